"""Builds the model that a set of choices describes, keeping what is slow to make again."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantline.calibrate.collect import collect
from quantline.calibrate.hessian import Hessian, collect_hessians
from quantline.calibrate.statistics import Statistics
from quantline.data.samples import Sample
from quantline.export.qdq import Exported, emit
from quantline.graph.editing import name_of
from quantline.graph.layers import Layer, find_layers
from quantline.graph.standardize import with_opset
from quantline.progress import Progress
from quantline.quantize.equalization.chains import find_chains
from quantline.quantize.equalization.rewrite import Equalized, equalize
from quantline.quantize.gptq import round_gptq
from quantline.quantize.placement import place
from quantline.quantize.plan import FLOAT_PRECISIONS, INTEGER_PRECISIONS, Choices, Plan
from quantline.quantize.planner import make_plan, tensors_to_observe
from quantline.quantize.weights import (
    RoundedWeight,
    WeightFormat,
    round_nearest,
    with_corrected_bias,
)
from quantline.targets.schema import WIDE_TYPES_OPSET, Target

_PATCH_SAMPLES = 48


@dataclass(frozen=True)
class Draft:
    """The float model after equalization, with its statistics and its plan."""

    model: ir.Model
    statistics: Statistics
    plan: Plan


class Quantizer:
    """A tensor's equalization factors must be the same in all choices that equalize it."""

    def __init__(
        self,
        model: ir.Model,
        statistics: Statistics,
        target: Target,
        samples: Sequence[Sample],
        progress: Progress,
    ) -> None:
        self.model, self.statistics, self.target = model, statistics, target
        self.samples, self.progress = samples, progress
        self.layers, self.chains = find_layers(model), find_chains(model)
        self._chains_at: dict[str, list[str]] = defaultdict(list)
        for tensor, chain in self.chains.items():
            for layer in chain.layers:
                self._chains_at[layer.name].append(tensor)
        self._equalized = Equalized(model, {})
        self._raised: tuple[ir.Model | None, ir.Model] = None, model
        self._chain_statistics: dict[str, Statistics] = {}
        self._hessians: dict[str, Hessian] | None = None
        self._rounded: dict[tuple[object, ...], RoundedWeight] = {}

    def build(self, choices: Choices) -> tuple[Plan, Exported]:
        draft = self.draft(choices)
        weights, model = self.round_weights(draft), draft.model
        if draft.plan.needs_wide_types:  # only then, as many vendors' tools stop at opset 19
            if self._raised[0] is not model:
                self._raised = model, with_opset(model, WIDE_TYPES_OPSET)
            model = self._raised[1]
        return draft.plan, emit(model, draft.plan, weights, self.target)

    def draft(self, choices: Choices) -> Draft:
        self.observe_equalized(choices)
        self._observe_missing(choices)
        statistics, model = self._statistics_for(choices), self._equalize(choices).model
        return Draft(model, statistics, make_plan(model, statistics, self.target, choices))

    def observe_equalized(self, choices: Choices) -> None:
        """Calibrate what the choices' equalization changes. Chains share no tensors, so one pass
        over many of them serves any subset."""
        missing = [tensor for tensor in choices.equalized if tensor not in self._chain_statistics]
        if not missing:
            return
        equalized = self._equalize(choices)
        axes = tensors_to_observe(equalized.model, self.target, choices)
        changed = {t: [name for name in equalized.changed[t] if name in axes] for t in missing}
        wanted = {name: axes[name] for names in changed.values() for name in names}
        found = collect(equalized.model, wanted, self.samples, self.progress)
        for tensor, names in changed.items():
            self._chain_statistics[tensor] = {name: found[name] for name in names}

    def round_weights(self, draft: Draft) -> dict[str, RoundedWeight]:
        choices = draft.plan.choices
        if choices.compensate and self._hessians is None:
            layers = {c.name: c for c in self.layers.values() if _can_compensate(c)}
            samples = self.samples[:_PATCH_SAMPLES]
            self._hessians = collect_hessians(self.model, layers, samples, self.progress)
        layers = find_layers(draft.model)
        names = [
            name for name in layers if draft.plan.nodes[name].precision not in FLOAT_PRECISIONS
        ]
        tracked = self.progress.track(names, len(names), "rounding weights")
        return {name: self._round(layers[name], draft) for name in tracked}

    def changed_with(self, tensor: str) -> list[str]:
        """The calibrated tensors that equalizing this one changes."""
        return list(self._chain_statistics[tensor])

    def forget_other_roundings(self, choices: Choices) -> None:
        """Each rounding of all layers takes a quarter of the float model's memory."""
        self._rounded = {
            key: weight for key, weight in self._rounded.items() if key[1] == _method(choices)
        }

    def _statistics_for(self, choices: Choices) -> Statistics:
        statistics = dict(self.statistics)
        for tensor in choices.equalized:
            for name in self._equalize(choices).changed[tensor]:
                statistics.pop(name, None)
            statistics |= self._chain_statistics[tensor]
        return statistics

    def _observe_missing(self, choices: Choices) -> None:
        """Now and then, a choice gives a scale of its own to a tensor that had none before."""
        equalized, known = self._equalize(choices), self._statistics_for(choices)
        needed = place(equalized.model, self.target, choices).measured()
        if missing := {name: () for name in needed if name not in known}:
            chain_of = {
                name: tensor for tensor, names in equalized.changed.items() for name in names
            }
            for name, found in collect(
                equalized.model, missing, self.samples, self.progress
            ).items():
                own = (
                    self._chain_statistics[chain_of[name]] if name in chain_of else self.statistics
                )
                own[name] = found

    def _equalize(self, choices: Choices) -> Equalized:
        if self._equalized.changed.keys() != choices.equalized.keys():
            self._equalized = Equalized(self.model, {})  # frees the old copy first
            self._equalized = equalize(self.model, choices.equalized)
        return self._equalized

    def _round(self, layer: Layer, draft: Draft) -> RoundedWeight:
        choices = draft.plan.choices
        form = self._format(layer, draft)
        chains = tuple(t for t in self._chains_at[layer.name] if t in choices.equalized)
        key = (layer.name, _method(choices), form, chains)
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
                weight = with_corrected_bias(
                    layer, weight, observed.channels[layer.channel_axis].mean
                )
        self._rounded[key] = weight
        return weight

    def _format(self, layer: Layer, draft: Draft) -> WeightFormat:
        choices, precision = draft.plan.choices, draft.plan.nodes[layer.name].precision
        in_integers = precision in INTEGER_PRECISIONS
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


def _method(choices: Choices) -> tuple[bool, ...]:
    return choices.compensate, choices.correct_bias, choices.per_channel


def _can_compensate(layer: Layer) -> bool:
    return (
        layer.regular and layer.node.op_type != "ConvTranspose" and layer.input.const_value is None
    )
