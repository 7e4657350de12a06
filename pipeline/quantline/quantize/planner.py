"""Makes a plan from choices: placement, then a scale for each quantized tensor."""

import numpy as np
import onnx_ir as ir

from quantline.calibrate.methods import choose_range
from quantline.calibrate.methods.base import Range, RangeOptions
from quantline.calibrate.methods.mse import squared_error
from quantline.calibrate.statistics import Statistics, TensorStatistics
from quantline.graph.editing import constant, name_of
from quantline.graph.layers import Layer, find_layers
from quantline.graph.operands import is_pixels
from quantline.graph.saturation import OPEN, clamp_bounds, visible_range
from quantline.quantize.alignment import align_shifts
from quantline.quantize.equalization.chains import find_chains
from quantline.quantize.grid import retyped, step_count, tensor_plan
from quantline.quantize.groups import Group, group_bits, scale_groups
from quantline.quantize.placement import Placement, place
from quantline.quantize.plan import Choices, NodePlan, Plan, TensorPlan
from quantline.targets.schema import Activations, Target, bits_of


def tensors_to_observe(model: ir.Model, target: Target, choices: Choices) -> dict[str, list[int]]:
    """Return the tensors whose statistics most plans need, with their channel axes.

    Float nodes are left out of account, so that excluding one needs no new calibration.
    """
    widest = Choices(forced=choices.forced, widths=choices.widths, rounded=choices.rounded)
    axes: dict[str, list[int]] = {name: [] for name in place(model, target, widest).measured()}
    for layer in find_layers(model).values():
        if layer.regular and constant(layer.input) is None:
            measured = [layer.output] if layer.output.name in axes else []
            for name in map(name_of, [layer.input, *measured]):
                axes[name] = sorted({*axes.get(name, ()), layer.channel_axis})
    for chain in find_chains(model).values():  # their channels' extremes outlast equalization
        for name in (name_of(node.outputs[0]) for node in chain.path):
            if name in axes:
                axes[name] = sorted({*axes[name], chain.readers[0].channel_axis})
    return axes


def gets_fourth_channel(layer: Layer, choices: Choices) -> bool:
    """Tell whether to add a channel to a colour image: integer kernels take four at a time.

    It would pair the weights anew, so it is left out where their pairs are limited.
    """
    is_plain = layer.node.op_type == "Conv" and layer.groups == 1 and layer.weight.ndim == 4
    is_free = not (choices.limit_pairs or choices.unsigned_weights or choices.rounded)
    return choices.rearranges_channels and is_free and is_plain and layer.input_channels == 3


def measured_range(
    value: ir.Value, statistics: Statistics, activations: Activations, choices: Choices
) -> Range:
    name, steps = name_of(value), step_count(activations)
    if is_pixels(value) and steps == 255:
        return 0, 255
    options = RangeOptions(steps, activations.symmetric, choices.percentile)
    method = choices.tensor_methods.get(name, choices.range_method)
    if bits_of(activations.dtype) > 8:  # steps are cheap, and this leaves room for new data
        method = "mse"
    low, high = choose_range(method, statistics[name], options)
    # Stay within a fused activation's bounds, and within what the readers can tell apart.
    producer = value.producer()
    clamp = clamp_bounds(producer) if producer else None
    for floor, ceiling in (clamp or OPEN, visible_range(value)):
        low, high = max(low, float(np.min(floor))), min(high, float(np.max(ceiling)))
    if activations.power_of_two and method != "minmax" and statistics[name].samples:
        return _better_power_of_two(tensor_plan(low, high, activations), statistics[name], steps)
    return low, high


def _better_power_of_two(grid: TensorPlan, observed: TensorStatistics, steps: int) -> Range:
    """Choose between the power that holds the range and the next one down, which clips."""
    high = grid.scale * steps / np.array([2.0, 4.0])
    best = float(high[np.argmin(squared_error(observed, -high, high, steps))])
    return -best, best


def make_plan(
    model: ir.Model, statistics: Statistics, target: Target, choices: Choices, placement: Placement
) -> Plan:
    groups = scale_groups(placement)
    widths = group_bits(groups, placement, choices, bits_of(target.activations.dtype))
    tensors: dict[str, TensorPlan] = {}
    for group, bits in zip(groups, widths, strict=True):
        activations = target.activations.with_bits(bits) or target.activations
        grid = _group_grid(group, placement, statistics, activations, choices)
        for value in group:
            root = placement.root(value)
            link = {} if root is value else {"source": "derived", "derived_from": name_of(root)}
            tensors[name_of(value)] = grid.but(**link)
    if target.shifts:
        align_shifts(model, placement.nodes, groups, tensors, target.shifts)
    nodes = _with_widths(model, placement.nodes, tensors, target.one_type_per_node)
    return plan_for(target, choices, nodes, tensors)


def plan_for(
    target: Target, choices: Choices, nodes: dict[str, NodePlan], tensors: dict[str, TensorPlan]
) -> Plan:
    return Plan(
        target=target.name,
        activation_dtype=target.activations.dtype,
        symmetric=target.activations.symmetric,
        choices=choices,
        nodes=nodes,
        tensors=tensors,
    )


def _group_grid(
    group: Group,
    placement: Placement,
    statistics: Statistics,
    activations: Activations,
    choices: Choices,
) -> TensorPlan:
    if (array := constant(placement.root(group[0]))) is not None:
        exact = tensor_plan(float(array.min()), float(array.max()), activations)
        return exact.but(source="constant")
    roots = [value for value in group if placement.tensors[value] is None]
    for rule in filter(None, map(placement.fixed.get, roots)):
        if fixed := rule.fixed.get(activations.dtype):
            return TensorPlan(dtype=activations.dtype, source="fixed", **fixed.model_dump())
    for value in [*roots, *group]:
        if loaded := choices.loaded_tensors.get(name_of(value)):
            return retyped(loaded, activations).but(source="loaded")
    ranges = [measured_range(value, statistics, activations, choices) for value in roots]
    lows, highs = zip(*ranges, strict=True)
    return tensor_plan(min(lows), max(highs), activations)


def _with_widths(
    model: ir.Model, nodes: dict[str, NodePlan], tensors: dict[str, TensorPlan], by_result: bool
) -> dict[str, NodePlan]:
    """Mark as int16 the nodes that read such a tensor, or give one, and what is fused into them."""
    nodes, layers = dict(nodes), find_layers(model) if by_result else {}
    for node in model.graph:
        planned = nodes[name_of(node)]
        sides = [node.inputs[index] for index in planned.inputs]
        if by_result and sides and planned.integer_output:
            layer = layers.get(name_of(node))
            sides += [layer.output] if layer else node.outputs
        is_wide = any(bits_of(tensors[name_of(value)].dtype) > 8 for value in sides)
        if planned.fused_into:
            is_wide = nodes[planned.fused_into].precision == "int16"
        if is_wide:
            nodes[name_of(node)] = planned.but(precision="int16")
    return nodes
