"""Builds the `QuantizedGraph` that a set of choices describes."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from quantline.calibrate.statistics import Statistics
from quantline.graph.editing import name_of
from quantline.graph.large import weight_bytes
from quantline.graph.layers import Layer, find_layers
from quantline.memory import free_graphs
from quantline.quantize.bias import for_kernel
from quantline.quantize.equalization.chains import find_chains
from quantline.quantize.equalization.rewrite import Equalized, equalize
from quantline.quantize.grid import widened
from quantline.quantize.observed import Observer
from quantline.quantize.placement import place
from quantline.quantize.plan import STATIC_PRECISIONS, Choices, NodePlan, Plan
from quantline.quantize.planner import make_plan
from quantline.quantize.quantized_graph import QuantizedGraph
from quantline.quantize.rounding import Hessians, WeightRounder, round_recurrent
from quantline.quantize.tied import tied_tables
from quantline.quantize.twins import find_twins, treated_alike
from quantline.quantize.weights import RoundedWeight
from quantline.targets.schema import Target
from quantline.targets.shifts import feeds_leaky_relu


@dataclass(frozen=True)
class Draft:
    """The float model after equalization, with its statistics and its plan."""

    model: ir.Model
    statistics: Statistics
    plan: Plan
    layers: dict[str, Layer]


class Quantizer:
    """Turns `Choices` into a `QuantizedGraph`, and keeps what is slow to compute again.

    A tensor's equalization factors must be the same in all choices that equalize it.
    """

    def __init__(self, observer: Observer, target: Target, hessians: Hessians) -> None:
        self.observer, self.target, self.memo = observer, target, observer.memo
        self.model, self.statistics = observer.model, observer.calibrated
        self.samples, self.runtime, self.progress = (
            observer.samples,
            observer.runtime,
            observer.progress,
        )
        self.layers, self.chains = find_layers(self.model), find_chains(self.model)
        self.rounder = WeightRounder(self.layers, self.chains, self.statistics, hessians, self.memo)
        self.twins, self._equalized = find_twins(self.layers), Equalized(self.model, {})
        self._draft: Draft | None = None

    def build(self, choices: Choices) -> QuantizedGraph:
        draft = self.draft(choices)
        weights, plan = self.round_weights(draft), draft.plan
        for name, layer in draft.layers.items():
            if plan.nodes[name].precision in STATIC_PRECISIONS:
                source = plan.tensors[name_of(layer.input)]
                if self.target.one_type_per_node and plan.nodes[name].precision == "int16":
                    source = widened(source, self.target.activations)
                result = plan.tensors.get(name_of(layer.output))
                result_scale = result.scale if result else None
                weights[name] = for_kernel(
                    weights[name],
                    source.scale,
                    result_scale,
                    self.target,
                    feeds_leaky_relu(layer.output),
                )
        if self.target.runs_in_onnxruntime and not choices.unsigned_weights:
            weights |= tied_tables(draft.layers, weights)
        return QuantizedGraph(
            draft.model, self.target, plan, weights, round_recurrent(draft.model, plan)
        )

    def place(self, choices: Choices) -> dict[str, NodePlan]:
        """Return each node's precision under these choices, without computing any scale."""
        return place(self.model, self.target, treated_alike(choices, self.twins)).nodes

    def draft(self, choices: Choices) -> Draft:
        """Plan the choices. The last draft is kept, as one step of a search asks for it often."""
        choices = treated_alike(choices, self.twins)
        if self._draft is None or self._draft.plan.choices != choices:
            self._draft = None
            equalized = self._equalize(choices)
            model, placement = equalized.model, place(equalized.model, self.target, choices)
            statistics = self.observer.statistics(equalized, placement.measured())
            plan = make_plan(model, statistics, self.target, choices, placement)
            plan.offsets.update(self._offsets(plan))
            self._draft = Draft(model, statistics, plan, find_layers(model))
        return self._draft

    def round_weights(self, draft: Draft) -> dict[str, RoundedWeight]:
        return self.rounder.round(draft.layers, draft.plan, self.target, self.progress)

    def forget_trial_statistics(self) -> None:
        """Drop what was calibrated for earlier choices, so that the next build equals a replay."""
        self.observer.forget_uncalibrated()
        self._draft = None

    def _offsets(self, plan: Plan) -> Iterator[tuple[str, list[float]]]:
        for tensor in plan.choices.centered:
            mean = self.statistics[tensor].channels[-1].mean / plan.choices.equalized.get(tensor, 1)
            for layer in self.chains[tensor].readers:
                if plan.nodes[layer.name].precision == "dynamic":
                    yield layer.name, [float(f"{value:.4g}") for value in mean.tolist()]

    def _equalize(self, choices: Choices) -> Equalized:
        if self._equalized.changed.keys() != choices.equalized.keys():
            self._equalized = Equalized(self.model, {})  # frees the old copy first
            free_graphs(weight_bytes(self.model))
            self._equalized = equalize(self.model, choices.equalized)
        return self._equalized
