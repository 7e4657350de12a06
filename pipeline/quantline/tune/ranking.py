"""Ranks tensors and weights by the output error that rounding each one causes."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from quantline.analysis.sensitivity import Change, measure_changes
from quantline.calibrate.methods import METHODS
from quantline.data.samples import Sample
from quantline.graph.editing import name_of
from quantline.graph.layers import Layer, find_layers
from quantline.quantize.grid import dequantize, quantize, tensor_plan
from quantline.quantize.plan import Choices, TensorPlan
from quantline.quantize.planner import measured_tensor
from quantline.quantize.weights import RoundedWeight
from quantline.signature import Array
from quantline.targets.schema import Activations
from quantline.tune.effort import affordable
from quantline.tune.recovery import keep_if_better
from quantline.tune.trials import Trials
from quantline.tune.workshop import Draft

_DYNAMIC = Activations(dtype="uint8", symmetric=False)  # as DynamicQuantizeLinear defines it


def tensor_losses(trials: Trials, choices: Choices, budget: float) -> dict[str, float]:
    """For each tensor that is rounded on a scale of its own."""
    draft = trials.workshop.draft(choices)
    values = ir.convenience.create_value_mapping(draft.model.graph)
    grids: dict[str, TensorPlan | None] = {
        name: tensor
        for name, tensor in draft.plan.tensors.items()
        if _is_rounded(draft, values[name])
    }
    for name, layer in find_layers(draft.model).items():
        if draft.plan.nodes[name].precision == "dynamic":
            grids.setdefault(name_of(layer.input), None)
    changes = [_rounding(draft, values[name], grid) for name, grid in grids.items()]
    losses = _measure(trials, draft, changes, budget, least=1)
    return dict(zip(grids, losses.tolist(), strict=True))


def try_mixed_ranges(trials: Trials, choices: Choices, tensors: Iterable[str]) -> Choices:
    """Give each of the tensors the range method under which it harms the outputs least."""
    draft, target = trials.workshop.draft(choices), trials.workshop.target
    values = ir.convenience.create_value_mapping(draft.model.graph)
    methods = sorted(METHODS, key=lambda method: method != choices.range_method)
    names = [name for name in tensors if name in draft.plan.tensors]
    changes = [
        _rounding(
            draft,
            values[name],
            measured_tensor(
                values[name], draft.statistics, target, choices.but(range_method=method)
            ),
        )
        for name in names
        for method in methods
    ]
    losses = _measure(trials, draft, changes, trials.effort.sensitivity, least=2)
    picked = {
        name: methods[int(row.argmin())]
        for name, row in zip(names, losses.reshape(-1, len(methods)), strict=True)
        if row.min() < 0.8 * row[0]  # a smaller gain may be luck
    }
    name = f"a range method of their own for {len(picked)} tensor(s)"
    return keep_if_better(trials, name, choices, choices.but(tensor_methods=picked))


def weight_losses(trials: Trials, choices: Choices) -> dict[str, float]:
    """For each layer with 8-bit weights."""
    draft = trials.workshop.draft(choices)
    layers, rounded = find_layers(draft.model), trials.workshop.round_weights(draft)
    changes = [
        Change(name_of(layers[name].output), weights=partial(_constants, layers[name], weight))
        for name, weight in rounded.items()
    ]
    losses = _measure(trials, draft, changes, trials.effort.sensitivity, least=1)
    return dict(zip(rounded, losses.tolist(), strict=True))


def _measure(
    trials: Trials, draft: Draft, changes: Sequence[Change], budget: float, least: int
) -> Array:
    if not changes:
        return np.zeros(0)
    cost = len(changes) * trials.workload.total / 2  # on average half the model runs again
    samples: Sequence[Sample] = trials.all[: min(affordable(budget, cost, least), 32)]
    progress = trials.workshop.progress
    return np.asarray(
        measure_changes(draft.model, changes, samples, trials.objective, progress).mean(axis=1)
    )


def _is_rounded(draft: Draft, value: ir.Value) -> bool:
    return draft.plan.tensors[name_of(value)].source == "measured"


def _rounding(draft: Draft, value: ir.Value, grid: TensorPlan | None) -> Change:
    """Without a grid, the range is each sample's own."""

    def distort(array: Array) -> Array:
        tensor = grid or tensor_plan(array.min(initial=0), array.max(initial=0), _DYNAMIC)
        return np.asarray(dequantize(quantize(array, tensor), tensor))

    nodes = draft.plan.nodes
    producer = nodes.get(name_of(value.producer()))
    readers = [name_of(node) for node in value.consumers()]
    rounding = [n for n in readers if n in nodes and nodes[n].precision in ("int8", "dynamic")]
    for_all = (producer and producer.integer_output) or (
        rounding == readers and not value.is_graph_output()
    )
    return Change(name_of(value), distort, None if for_all else frozenset(rounding))


def _constants(layer: Layer, weight: RoundedWeight) -> dict[str, Array]:
    constants = {
        name_of(layer.node.inputs[layer.weight_index]): layer.from_rows(weight.real_rows())
    }
    if layer.bias_slot and layer.bias is not None and weight.bias is not None:
        node, index = layer.bias_slot
        constants[name_of(node.inputs[index])] = weight.bias.astype(np.float32)
    return constants
