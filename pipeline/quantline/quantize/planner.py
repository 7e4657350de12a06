"""plan(graph, statistics, target, choices): placement, then a scale for each quantized tensor."""

import onnx_ir as ir

from quantline.calibrate.methods import choose_range
from quantline.calibrate.methods.base import RangeOptions
from quantline.calibrate.statistics import Statistics
from quantline.graph.editing import constant, name_of
from quantline.graph.layers import find_layers
from quantline.quantize.grid import step_count, tensor_plan
from quantline.quantize.placement import clamp_bounds, place
from quantline.quantize.plan import Choices, Plan, TensorPlan
from quantline.targets.schema import Target


def tensors_to_observe(model: ir.Model, target: Target, choices: Choices) -> dict[str, list[int]]:
    """The tensors whose statistics a plan needs, with the channel axis of each layer's input."""
    placement = place(model, target, choices.nodes)
    axes: dict[str, list[int]] = {
        name_of(value): []
        for value, owner in placement.tensors.items()
        if owner is None and constant(value) is None
    }
    for layer in find_layers(model).values():
        if layer.regular and constant(layer.input) is None:
            name = name_of(layer.input)
            axes[name] = sorted({*axes.get(name, ()), layer.channel_axis})
    return axes


def make_plan(model: ir.Model, statistics: Statistics, target: Target, choices: Choices) -> Plan:
    placement = place(model, target, choices.nodes)
    activations = target.activations
    options = RangeOptions(step_count(activations), activations.symmetric, choices.percentile)
    tensors: dict[str, TensorPlan] = {}
    for value, owner in placement.tensors.items():
        if (array := constant(value)) is not None:
            exact = tensor_plan(float(array.min()), float(array.max()), activations)
            tensors[name_of(value)] = exact.model_copy(update={"source": "constant"})
        elif owner is None:
            low, high = choose_range(choices.range_method, statistics[name_of(value)], options)
            if (producer := value.producer()) and (bounds := clamp_bounds(producer)):
                low, high = max(low, bounds[0]), min(high, bounds[1])
            tensors[name_of(value)] = tensor_plan(low, high, activations)
    for value, owner in placement.tensors.items():
        if owner is not None:
            while (further := placement.tensors[owner]) is not None:
                owner = further
            link = {"source": "derived", "derived_from": name_of(owner)}
            tensors[name_of(value)] = tensors[name_of(owner)].model_copy(update=link)
    return Plan(target=target.name, choices=choices, nodes=placement.nodes, tensors=tensors)
