"""plan(graph, statistics, target, choices): placement, then a scale for each quantized tensor."""

import numpy as np
import onnx_ir as ir

from quantline.calibrate.methods import choose_range
from quantline.calibrate.methods.base import RangeOptions
from quantline.calibrate.statistics import Statistics
from quantline.graph.editing import constant, name_of
from quantline.graph.layers import find_layers
from quantline.graph.saturation import OPEN, clamp_bounds, visible_range
from quantline.quantize.grid import step_count, tensor_plan
from quantline.quantize.placement import place
from quantline.quantize.plan import Choices, Plan, TensorPlan
from quantline.targets.schema import Target


def tensors_to_observe(model: ir.Model, target: Target, choices: Choices) -> dict[str, list[int]]:
    """The tensors whose statistics a plan may need, with their channel axes beside layers."""
    placements = (place(model, target, Choices()), place(model, target, choices))
    axes: dict[str, list[int]] = {
        name_of(value): []
        for placement in placements
        for value, owner in placement.tensors.items()
        if owner is None and constant(value) is None
    }
    for layer in find_layers(model).values():
        if layer.regular and constant(layer.input) is None:
            measured = [layer.output] if layer.output.name in axes else []
            for name in map(name_of, [layer.input, *measured]):
                axes[name] = sorted({*axes.get(name, ()), layer.channel_axis})
    return axes


def measured_tensor(
    value: ir.Value, statistics: Statistics, target: Target, choices: Choices
) -> TensorPlan:
    activations, name = target.activations, name_of(value)
    options = RangeOptions(step_count(activations), activations.symmetric, choices.percentile)
    method = choices.tensor_methods.get(name, choices.range_method)
    low, high = choose_range(method, statistics[name], options)
    # Stay within a fused activation's bounds, and within what the readers can tell apart.
    producer = value.producer()
    for floor, ceiling in (
        (clamp_bounds(producer) if producer else None) or OPEN,
        visible_range(value),
    ):
        low, high = max(low, float(np.min(floor))), min(high, float(np.max(ceiling)))
    return tensor_plan(low, high, activations)


def make_plan(model: ir.Model, statistics: Statistics, target: Target, choices: Choices) -> Plan:
    placement = place(model, target, choices)
    tensors: dict[str, TensorPlan] = {}
    for value, owner in placement.tensors.items():
        if (array := constant(value)) is not None:
            exact = tensor_plan(float(array.min()), float(array.max()), target.activations)
            tensors[name_of(value)] = exact.model_copy(update={"source": "constant"})
        elif owner is None:
            tensors[name_of(value)] = measured_tensor(value, statistics, target, choices)
    for value, owner in placement.tensors.items():
        if owner is not None:
            while (further := placement.tensors[owner]) is not None:
                owner = further
            link = {"source": "derived", "derived_from": name_of(owner)}
            tensors[name_of(value)] = tensors[name_of(owner)].model_copy(update=link)
    return Plan(target=target.name, choices=choices, nodes=placement.nodes, tensors=tensors)
