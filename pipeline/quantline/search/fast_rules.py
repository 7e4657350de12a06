"""Rules that need statistics but no trial: what a search nearly always chooses for a structure."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantline.calibrate.workload import Workload, affordable
from quantline.data.samples import Split
from quantline.graph.editing import is_op, name_of
from quantline.graph.layers import Layer
from quantline.graph.selection import leading_to
from quantline.metrics.slices import group_by_range
from quantline.quantize.equalization.chains import Chain
from quantline.quantize.equalization.factors import Equalization, NoiseModel
from quantline.quantize.plan import Choices, NodeChoice
from quantline.quantize.quantizer import Draft, Quantizer
from quantline.search import thresholds
from quantline.search.aim import Aim
from quantline.search.equalization import Found, with_factors


def fewer_samples(split: Split, run_cost: float) -> Split:
    """Cut the samples down to what a fast conversion of a heavy model can afford."""
    fit = affordable(thresholds.FAST_FIT_MACS, run_cost, thresholds.FAST_FIT_SAMPLES)
    report = affordable(thresholds.FAST_REPORT_MACS, run_cost, thresholds.FAST_REPORT_SAMPLES)
    return replace(split, fit=split.fit[:fit], report=split.report[:report])


class Rule(NamedTuple):
    name: str
    reason: str
    choices: Choices  # with this rule and all before it
    choice: str  # the field that it sets


def is_transformer(quantizer: Quantizer) -> bool:
    macs = quantizer.observer.workload.macs
    products = sum(
        macs.get(n, 0) for n, layer in quantizer.layers.items() if not layer.is_convolution
    )
    share = products / (sum(macs.get(name, 0) for name in quantizer.layers) or 1)
    nodes = quantizer.model.graph
    attends = any(is_op(n, "MatMul", "Attention") and n.name not in quantizer.layers for n in nodes)
    return attends and share > thresholds.MIN_TRANSFORMER_SHARE


def by_structure(quantizer: Quantizer, choices: Choices, found: Found, aim: Aim) -> Iterator[Rule]:
    if in_transformer := is_transformer(quantizer):
        tensors, reason = list(found), "a transformer has a few loud channels"
    else:
        reason = "their channels are uneven"
        tensors = [t for t in found if _pays_in_convolutions(quantizer.chains[t], found[t])]
    if tensors:
        choices = with_factors(choices, found, tensors)
        yield Rule(f"equalize {len(tensors)} tensor(s)", reason, choices, "equalized")
    if in_transformer and aim.choose_dynamic:
        nodes = quantizer.place(dynamic := choices.but(dynamic=True))
        if any(node.precision == "dynamic" for node in nodes.values()):
            yield Rule("dynamic ranges", "a transformer's ranges vary widely", dynamic, "dynamic")


def _pays_in_convolutions(chain: Chain, found: Equalization) -> bool:
    is_strong = found.gain >= thresholds.STRONG_EQUALIZATION
    if chain.needs_no_mul:
        return is_strong or any(one.is_depthwise for one in chain.layers)
    return is_strong and chain.is_gated


def apply_structural_rules(quantizer: Quantizer, choices: Choices, workload: Workload) -> Choices:
    if quantizer.target.integer_only:
        return choices
    draft = quantizer.draft(choices)
    heads = find_heads(draft.model, workload)
    feeders = {name_of(layer.input.producer()) for layer in quantizer.layers.values()}
    inner = leading_to(draft.model, feeders)
    raised = {}
    for name, layer in draft.layers.items():
        if draft.plan.nodes[name].precision != "int8" or name in choices.forced:
            continue
        is_evened = name_of(quantizer.layers[name].input) in choices.equalized
        reason = None if is_evened else _uneven_input(layer, draft)
        if name not in inner and draft.plan.nodes[name].integer_output:
            is_free = name in heads and not (quantizer.target.float_is_costly or choices.rounded)
            reason = reason or _needless_rounding(layer, draft, is_free)
        if reason:
            raised[name] = NodeChoice(precision="int8_weights", reason=reason)
    return choices.but(nodes=raised | choices.nodes)


def find_heads(model: ir.Model, workload: Workload) -> set[str]:
    """Return the nodes behind the last layer that holds a notable share of the MACs."""
    small = thresholds.MAX_HEAD_SHARE * sum(workload.macs.values())
    body = leading_to(model, {name for name, macs in workload.macs.items() if macs > small})
    return {name_of(node) for node in model.graph} - body


def _uneven_input(layer: Layer, draft: Draft) -> str | None:
    source = name_of(layer.input)
    observed = draft.statistics.get(source)  # that of a stack of matrices may borrow its scale
    channels = observed.channels.get(layer.channel_axis) if observed else None
    if channels is None or not channels.variance.any():
        return None
    step = draft.plan.tensors[source].scale
    noise = NoiseModel(layer, channels).from_input(np.ones(layer.input_channels), step**2)
    if noise <= 10 ** (-thresholds.MIN_LAYER_DB / 10):
        return None
    decibels = -10 * math.log10(noise)
    return f"its input joins very different ranges; one scale would leave {decibels:.0f} dB"


def _needless_rounding(layer: Layer, draft: Draft, is_small: bool) -> str | None:
    """Return a reason, if any, not to let a last layer round the model's result to 8 bits."""
    if is_small:
        return "it is a small last layer, and in float its result is not rounded"
    observed = draft.statistics.get(name_of(layer.output))
    channels = observed.channels.get(layer.channel_axis) if observed else None
    if channels and len(group_by_range(-channels.low, channels.high)[0]) > 1:
        return "it is a last layer whose channels have very different ranges"
    return None
