"""What the config, the target or a saved plan decides before anything is measured."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx_ir as ir

from quantline.calibrate.methods import METHODS
from quantline.calibrate.methods.base import DEFAULT_PERCENTILE
from quantline.errors import QuantlineError
from quantline.export.short_convolutions import find_short
from quantline.files import shown
from quantline.graph.editing import name_of
from quantline.graph.layers import Layer, find_layers
from quantline.graph.selection import cut_advice
from quantline.quantize.float_nodes import float_nodes
from quantline.quantize.placement import place
from quantline.quantize.plan import Choices, NodeChoice, Plan
from quantline.quantize.saved_plan import choices_of, plan_fits
from quantline.quantize.weights import LIMIT
from quantline.runtime.host import saturates
from quantline.targets.layer_rules import rows_saturate
from quantline.targets.schema import Target, bits_of
from quantline.workflow.conditions import with_exact_conditions
from quantline.workflow.interface import removed_nodes, with_interface
from quantline.workflow.node_overrides import with_overrides
from quantline.workflow.prepare import Prepared
from quantline.workflow.request import Request

_ALIASES = {"max": "minmax", "entropy": "kl"}


def initial_choices(request: Request, prepared: Prepared) -> tuple[Choices, list[str]]:
    """Return the choices that a search starts from, and warnings about keys with no effect."""
    config, model = request.config, prepared.model
    calibration, settings = config.calibration_parameters, config.quantization_parameters
    qat = {
        "loaded_tensors": dict(prepared.qat_tensors),
        "loaded_weights": _allowed_qat_weights(request, prepared),
    }
    if plan := request.saved_plan:
        warnings = _check_saved_plan(request, plan, model)
        return with_interface(request, model, choices_of(plan).but(**qat)), warnings
    method = _ALIASES.get(calibration.calibration_type, calibration.calibration_type)
    method = method if method in METHODS else "mse"  # as under default, mix, skip and load
    if calibration.calibration_type == "max" and calibration.max_percentile:
        method = "percentile"
    granularity = settings.weight_granularity or request.target.weights.granularity
    choices = Choices(
        range_method=method,
        percentile=calibration.max_percentile or DEFAULT_PERCENTILE,
        per_channel=granularity == "channel",
        limit_pairs=_needs_pair_limit(request),
        dynamic=settings.quant_type == "dynamic",
        correct_bias=request.overrides.correct_bias is not False and not config.uses_random_data,
        rearranges_channels=request.rearranges_channels,
        reaches_all_layers=True,
        short_convolutions=_short_convolutions(request, prepared),
        integer_only=request.target.integer_only,
        unsigned_weights=settings.weight_dtype == "uint8",
    )
    choices, warnings = with_overrides(request, prepared, choices.but(**qat))
    if method != "mse" and bits_of(request.target.activations.dtype) > 8 and config.is_integer:
        message = "no effect on 16-bit tensors. Their steps are fine enough to clip nothing."
        warnings.append(config.about("calibration_type", message))
    choices = with_exact_conditions(request, prepared, with_interface(request, model, choices))
    if prepared.is_random and config.is_integer and not settings.quant_type:
        reason = "integers cannot be verified in a random model; quant_type: static asks for them"
        choice = NodeChoice(precision="int8_weights", reason=reason)
        layers = [name for name in find_layers(model) if name not in choices.forced]
        choices = choices.but(nodes=dict.fromkeys(layers, choice) | choices.nodes)
    if choices.dynamic:
        choices = _without_static_layers(model, request.target, choices)
    return choices, warnings


def _short_convolutions(request: Request, prepared: Prepared) -> list[str]:
    """Only onnxruntime's kernels for x86 gain by a second axis."""
    is_for_x86 = request.target.runs_here and request.target.host != "arm"
    if not (is_for_x86 and request.backend == "onnxruntime" and request.config.is_integer):
        return []
    return find_short(find_layers(prepared.model).values(), prepared.workload.macs_of_a_run)


def without_ranges(choices: Choices, prepared: Prepared, nodes: Collection[str]) -> Choices:
    """Keep these nodes from computing in integers, as no sample has shown their ranges."""
    if not nodes:
        return choices
    layers, reason = find_layers(prepared.model), "no sample reaches its branch"
    weights = NodeChoice(precision="int8_weights", reason=reason)
    chosen = {
        name: weights if name in layers else weights.but(precision="float32") for name in nodes
    }
    forced = [name for name in choices.forced if name not in chosen]
    widths = {name: asked for name, asked in choices.widths.items() if name not in chosen}
    return choices.but(nodes=chosen | choices.nodes, forced=forced, widths=widths)


def require_integers(request: Request, prepared: Prepared, choices: Choices) -> None:
    """Under integer_only, refuse a model of which some node could only compute in float."""
    if not request.target.integer_only or request.target.prefers_integers:
        return
    model, config = prepared.model, request.config
    planned, removed = place(model, request.target, choices).nodes, removed_nodes(config, model)
    if left := float_nodes(model, planned, request.target, removed):
        first, more = left[0], f" {len(left) - 1} more node(s) cannot either." * (len(left) > 1)
        message = (
            f"the node {first.name} ({first.op_type}) cannot run in integers: "
            f"{planned[name_of(first)].reason}.{more} {cut_advice(first)} "
            "To let nodes compute in float, set integer_only: false."
        )
        raise QuantlineError(config.about("integer_only", message))


def _check_saved_plan(request: Request, plan: Plan, model: ir.Model) -> list[str]:
    if plan.target != request.target.name or not plan_fits(plan, model):
        message = (
            f"{shown(request.config.quantization_parameters.plan or Path())} was made for another "
            "graph, other input settings or another target. Remove the key to search again."
        )
        raise QuantlineError(request.config.about("plan", message))
    if plan.choices.limit_pairs or not _needs_pair_limit(request):
        return []
    return [
        "The plan comes from a CPU whose integer kernels do not saturate, and this one's do. "
        "The model is the same, but it is less accurate here, and so are the report's figures."
    ]


def _allowed_qat_weights(request: Request, prepared: Prepared) -> dict[str, list[float]]:
    """Return the scales of the QAT weights that the target allows. Others are rounded anew."""
    rules, layers = request.target.weights, find_layers(prepared.model)
    granularity = request.config.quantization_parameters.weight_granularity
    per_channel = granularity != "tensor" and rules.may_be_per_channel

    def is_allowed(layer: Layer, scales: list[float]) -> bool:
        rows = np.rint(layer.rows() / np.reshape(scales, (-1, 1)))
        can_saturate = rules.limit_pairs == "always" and not layer.is_depthwise
        return not (
            (len(scales) > 1 and not per_channel)
            or (rules.power_of_two and (np.log2(scales) % 1).any())
            or (rules.narrow and rows.min() < -LIMIT)
            or (can_saturate and rows_saturate(rows))
        )

    return {
        name: scales
        for name, scales in prepared.qat_weights.items()
        if name in layers and is_allowed(layers[name], scales)
    }


def _needs_pair_limit(request: Request) -> bool:
    rule = request.target.weights.limit_pairs
    if request.config.quantization_parameters.weight_dtype == "uint8":  # those kernels widen first
        return False
    return rule == "always" or (rule == "if_host_saturates" and saturates())


def _without_static_layers(model: ir.Model, target: Target, choices: Choices) -> Choices:
    nodes = place(model, target, choices).nodes
    reason = f"quant_type is dynamic, and {target.name} has no dynamic kernel for it"
    asked = {*choices.widths, *choices.weight_bits}
    static = [n for n in find_layers(model) if nodes[n].precision == "int8" and n not in asked]
    choice = NodeChoice(precision="int8_weights", reason=reason)
    return choices.but(nodes=choices.nodes | dict.fromkeys(static, choice))
