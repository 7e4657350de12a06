"""Builds the `QuantizedGraph` that a set of choices describes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantline.calibrate.collect import collect
from quantline.calibrate.hessian import Hessian, collect_hessians
from quantline.calibrate.statistics import Statistics
from quantline.data.samples import Sample
from quantline.graph.editing import name_of
from quantline.graph.layers import Layer, body_layers, find_layers
from quantline.progress import Progress
from quantline.quantize.bias import for_kernel
from quantline.quantize.equalization.chains import find_chains
from quantline.quantize.equalization.rewrite import Equalized, equalize
from quantline.quantize.gptq import round_gptq
from quantline.quantize.placement import place
from quantline.quantize.plan import FLOAT_PRECISIONS, STATIC_PRECISIONS, Choices, NodePlan, Plan
from quantline.quantize.planner import make_plan, tensors_to_observe
from quantline.quantize.quantized_graph import QuantizedGraph
from quantline.quantize.weights import (
    RoundedWeight,
    WeightFormat,
    round_nearest,
    with_corrected_bias,
)
from quantline.runtime.protocol import Runtime
from quantline.targets.schema import Target

_HESSIAN_SAMPLES = 48  # each gives many input vectors, so more add time and little else


@dataclass(frozen=True)
class Draft:
    """The float model after equalization, with its statistics and its plan."""

    model: ir.Model
    statistics: Statistics
    plan: Plan


class _Method(NamedTuple):
    gptq: bool
    correct_bias: bool
    per_channel: bool


class _Rounding(NamedTuple):
    """All that a layer's rounded weight depends on."""

    layer: str
    method: _Method
    form: WeightFormat
    equalized: tuple[str, ...]


class Quantizer:
    """Turns `Choices` into a `QuantizedGraph`, and keeps what is slow to compute again.

    A tensor's equalization factors must be the same in all choices that equalize it.
    """

    def __init__(
        self,
        model: ir.Model,
        statistics: Statistics,
        target: Target,
        samples: Sequence[Sample],
        runtime: Runtime,
        progress: Progress,
    ) -> None:
        self.model, self.statistics, self.target = model, dict(statistics), target
        self._calibrated = statistics
        self.samples, self.runtime, self.progress = samples, runtime, progress
        self.layers, self.chains = find_layers(model), find_chains(model)
        self._chains_at: dict[str, list[str]] = defaultdict(list)
        for tensor, chain in self.chains.items():
            for layer in chain.layers:
                self._chains_at[layer.name].append(tensor)
        self._equalized = Equalized(model, {})
        self._chain_statistics: dict[str, Statistics] = {}
        self._hessians: dict[str, Hessian] | None = None
        self._rounded: dict[_Rounding, RoundedWeight] = {}

    def build(self, choices: Choices) -> QuantizedGraph:
        draft = self.draft(choices)
        weights, plan = self.round_weights(draft), draft.plan
        for name, layer in find_layers(draft.model).items():
            if plan.nodes[name].precision in STATIC_PRECISIONS:
                scale = plan.tensors[name_of(layer.input)].scale
                result = plan.tensors.get(name_of(layer.output))
                result_scale = result.scale if result else None
                weights[name] = for_kernel(weights[name], scale, result_scale, self.target)
        # Nothing is known of the tensors in a body, so its weights are rounded to nearest.
        form = WeightFormat(per_channel=choices.per_channel)
        for node in draft.model.graph:
            for node_id, layer in body_layers(node).items():
                if plan.nodes[node_id].precision == "int8_weights":
                    rounded = round_nearest(layer, form.scales(layer.rows()), form)
                    weights[node_id] = replace(rounded, bias=None)
        return QuantizedGraph(draft.model, self.target, plan, weights)

    def place(self, choices: Choices) -> dict[str, NodePlan]:
        """Return each node's precision under these choices, without computing any scale."""
        return place(self.model, self.target, choices).nodes

    def draft(self, choices: Choices) -> Draft:
        self.observe_equalized(choices)
        self._observe_missing(choices)
        statistics, model = self._statistics_for(choices), self._equalize(choices).model
        return Draft(model, statistics, make_plan(model, statistics, self.target, choices))

    def observe_equalized(self, choices: Choices) -> None:
        """Calibrate the tensors that the choices' equalization changes.

        Chains share no tensors, so one pass over many of them serves any subset.
        """
        missing = [tensor for tensor in choices.equalized if tensor not in self._chain_statistics]
        if not missing:
            return
        equalized = self._equalize(choices)
        axes = tensors_to_observe(equalized.model, self.target, choices)
        changed = {t: [name for name in equalized.changed[t] if name in axes] for t in missing}
        wanted = {name: axes[name] for names in changed.values() for name in names}
        found = collect(self.runtime, equalized.model, wanted, self.samples, self.progress)
        for tensor, names in changed.items():
            self._chain_statistics[tensor] = {name: found[name] for name in names}

    def round_weights(self, draft: Draft) -> dict[str, RoundedWeight]:
        choices = draft.plan.choices
        if choices.compensate and self._hessians is None:
            layers = {c.name: c for c in self.layers.values() if c.is_plain_product}
            samples = self.samples[:_HESSIAN_SAMPLES]
            self._hessians = collect_hessians(
                self.runtime, self.model, layers, samples, self.progress
            )
        layers, nodes = find_layers(draft.model), draft.plan.nodes
        names = [name for name in layers if nodes[name].precision not in FLOAT_PRECISIONS]
        tracked = self.progress.track(names, len(names), "rounding weights")
        return {name: self._round(layers[name], draft) for name in tracked}

    def changed_with(self, tensor: str) -> list[str]:
        """Return the calibrated tensors that equalizing this one changes."""
        return list(self._chain_statistics[tensor])

    def forget_other_roundings(self, choices: Choices) -> None:
        """Free the weights of other rounding methods, each a quarter of the float model's size."""
        method = _method(choices)
        self._rounded = {key: w for key, w in self._rounded.items() if key.method == method}

    def forget_trial_statistics(self) -> None:
        """Drop what was calibrated for earlier choices, so that the next build equals a replay.

        Equalizing one tensor changes the last bits of those behind it, and so of their ranges.
        """
        self.statistics, self._chain_statistics = dict(self._calibrated), {}
        # GPTQ reads the Hessians of the unequalized model, and no statistics.
        self._rounded = {key: w for key, w in self._rounded.items() if key.method.gptq}

    def _statistics_for(self, choices: Choices) -> Statistics:
        statistics = dict(self.statistics)
        for tensor in choices.equalized:
            for name in self._equalize(choices).changed[tensor]:
                statistics.pop(name, None)
            statistics |= self._chain_statistics[tensor]
        return statistics

    def _observe_missing(self, choices: Choices) -> None:
        """Calibrate any tensor to which the choices give its first scale of its own."""
        equalized, known = self._equalize(choices), self._statistics_for(choices)
        needed = place(equalized.model, self.target, choices).measured()
        if missing := {name: () for name in needed if name not in known}:
            found = collect(self.runtime, equalized.model, missing, self.samples, self.progress)
            chain_of = {n: tensor for tensor, names in equalized.changed.items() for n in names}
            for name, statistics in found.items():
                if name in chain_of:
                    self._chain_statistics[chain_of[name]][name] = statistics
                else:
                    self.statistics[name] = statistics

    def _equalize(self, choices: Choices) -> Equalized:
        if self._equalized.changed.keys() != choices.equalized.keys():
            self._equalized = Equalized(self.model, {})  # frees the old copy first
            self._equalized = equalize(self.model, choices.equalized)
        return self._equalized

    def _round(self, layer: Layer, draft: Draft) -> RoundedWeight:
        choices = draft.plan.choices
        form = self._format(layer, draft)
        chains = tuple(t for t in self._chains_at[layer.name] if t in choices.equalized)
        key = _Rounding(layer.name, _method(choices), form, chains)
        if key in self._rounded:
            return self._rounded[key]
        if loaded := choices.loaded_weights.get(layer.name):
            scale = np.array(loaded[0] if len(loaded) == 1 else loaded, np.float32)
            rows = np.rint(layer.rows() / scale.reshape(-1, 1)).astype(np.int8)  # may hold −128
            return RoundedWeight(rows, scale, layer.bias)

        scale = form.scales(layer.rows())
        hessian = (self._hessians or {}).get(layer.name) if choices.compensate else None
        if hessian and hessian.count:
            source = name_of(self.layers[layer.name].input)
            factors = np.asarray(choices.equalized.get(source, np.ones(layer.input_channels)))
            weight = round_gptq(layer, scale, hessian, factors, form, choices.correct_bias)
        else:
            weight = round_nearest(layer, scale, form)
            observed = draft.statistics.get(name_of(layer.input))
            if choices.correct_bias and observed and layer.channel_axis in observed.channels:
                mean = observed.channels[layer.channel_axis].mean
                weight = with_corrected_bias(layer, weight, mean)
        self._rounded[key] = weight
        return weight

    def _format(self, layer: Layer, draft: Draft) -> WeightFormat:
        choices, precision = draft.plan.choices, draft.plan.nodes[layer.name].precision
        in_integers = draft.plan.nodes[layer.name].is_integer
        bits = 8 if precision == "int8_weights" else choices.weight_bits.get(layer.name, 8)
        # Depthwise kernels widen to 16 bits before they multiply.
        can_saturate = precision in ("int8", "dynamic") and bits == 8 and not layer.is_depthwise
        return WeightFormat(
            bits,
            per_channel=choices.per_channel,
            limit_pairs=choices.limit_pairs and can_saturate,
            power_of_two=self.target.weights.power_of_two and in_integers,
            # OpenVINO pads an odd number of channels, which shifts the pairs of every other tap.
            either_pairing=self.target.backend == "openvino" and layer.input_channels % 2 == 1,
        )


def _method(choices: Choices) -> _Method:
    return _Method(choices.compensate, choices.correct_bias, choices.per_channel)
