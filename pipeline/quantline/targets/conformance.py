"""Where a finished model breaks a target's rules. It reads the graph alone, and trusts no plan."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import attribute, is_op, name_of
from quantline.graph.interface import is_integer_operator, quantized_node
from quantline.graph.qdq import Grid, grid_after, grid_before, grid_of, is_dequantizer, is_quantizer
from quantline.targets.layer_rules import (
    LAYER_TYPES,
    integer_operator_faults,
    layer_faults,
    positions_of,
    scale_faults,
    shift_faults,
)
from quantline.targets.schema import OperatorRule, Target
from quantline.targets.shifts import operator_bounds


def violations(model: ir.Model, target: Target) -> list[str]:
    """List each kind of fault, with the first node that has it. A float model has none."""
    if not quantized_node(model):
        return []
    found: dict[str, list[str]] = {}
    for index, node in enumerate(model.graph.all_nodes()):
        for fault in dict.fromkeys(_faults(node, target)):
            found.setdefault(fault, []).append(node.name or f"{node.op_type} #{index}")
    for value in model.graph.inputs if target.static_graph else ():
        if not value.is_initializer() and (value.shape is None or not _is_fixed(value.shape)):
            found.setdefault("has dynamic axes, which must be fixed", []).append(name_of(value))
    return [
        f"{names[0]}{f' (and {len(names) - 1} more)' * (len(names) > 1)}: {fault}."
        for fault, names in found.items()
    ]


def _is_fixed(shape: ir.Shape) -> bool:
    return all(isinstance(size, int) and size > 0 for size in shape)


def _faults(node: ir.Node, target: Target) -> Iterator[str]:
    if target.static_graph and is_op(node, "If", "Loop", "Scan"):
        yield f"{target.name} has no {node.op_type}"
    if is_integer_operator(node):
        if "integer_operators" not in target.accepts:
            yield f"{target.name} takes Q/DQ pairs, and no {node.op_type}"
        yield from integer_operator_faults(node, target)
    elif is_quantizer(node) or is_dequantizer(node):
        grid = grid_of(node)
        # A pair's faults are told once, at its first node. Weights are judged with their layer.
        source = node.inputs[0].producer() if node.inputs[0] else None
        repeats = source is not None and is_quantizer(source) and grid.same_as(grid_of(source))
        is_operand = not any(is_op(r, *LAYER_TYPES) for r in _readers(node)) and not _is_bias(node)
        is_operand &= not (grid.dtype == "int32" and "any_bias" in target.accepts)
        if not repeats and (grid.values is None or is_operand):
            yield from _activation_faults(grid, target)
    elif is_op(node, *LAYER_TYPES) and any(
        g and g.values is not None for g in map(grid_before, node.inputs[:2])
    ):
        yield from layer_faults(node, target)
    elif node.domain == "" and (rule := target.operators.get(node.op_type)):
        yield from _operator_faults(node, rule, target)


def _readers(node: ir.Node) -> list[ir.Node]:
    """Return a node's consumers, past a pair's DequantizeLinear and a weight's Transpose."""
    readers = []
    for reader in node.outputs[0].consumers():
        passes_on = is_dequantizer(reader) or is_op(reader, "Transpose")
        readers += _readers(reader) if passes_on else [reader]
    return readers


def _is_bias(node: ir.Node) -> bool:
    """Tell whether the node gives a MatMul's bias, which is the constant of the Add behind it."""
    adds = [reader for reader in _readers(node) if is_op(reader, "Add")]
    return any(value and is_op(value.producer(), "MatMul") for add in adds for value in add.inputs)


def _activation_faults(grid: Grid, target: Target) -> Iterator[str]:
    rules = target.activations
    is_io_type = grid.dtype in target.io_types and _is_outer(grid.node)
    if grid.dtype not in rules.types and not is_io_type:
        yield f"activations must be {' or '.join(rules.types)}, not {grid.dtype}"
        return
    if grid.is_per_axis and "per_axis_activations" not in target.accepts:
        yield "activations must have one scale, not one for each channel"
    limits = np.iinfo(grid.dtype)
    middle = (limits.min + limits.max + 1) // 2
    is_symmetric = limits.bits > 8 if rules.symmetric_if_wide else rules.symmetric
    if is_symmetric and not rules.may_be_asymmetric and (grid.zero_point != middle).any():
        yield f"activations must be symmetric, with zero point {middle}"
    if grid.scale is None:
        if not target.runs_in_onnxruntime:
            yield "scales must be constants"
        return
    yield from scale_faults(grid.scale, rules.power_of_two, "activation")
    if (grid.scale < 0.999 * rules.min_range / (limits.max - limits.min)).any():
        yield f"an activation's range must be at least {rules.min_range:g}"


def _is_outer(node: ir.Node) -> bool:
    source = node.inputs[0]
    return node.outputs[0].is_graph_output() or (source is not None and source.is_graph_input())


def _operator_faults(node: ir.Node, rule: OperatorRule, target: Target) -> Iterator[str]:
    data = node.inputs if rule.inputs == "all" else node.inputs[:1]
    inputs = [grid for grid in map(grid_before, data) if grid and grid.scale is not None]
    ties = rule.keeps_scale or rule.shares_scale or rule.fixed
    through = () if ties else tuple(target.fused_activations)
    results = [g for v in node.outputs if (g := grid_after(v, through)) and g.scale is not None]
    applies = all(attribute(node, key, value) == value for key, value in rule.only_if.items())
    if len(inputs) < len(data) or not results or not applies:
        return  # it runs in float
    must_agree = target.strict_scales and (rule.keeps_scale or rule.shares_scale)
    if must_agree and not all(grid.same_as(inputs[0]) for grid in (*inputs, *results)):
        yield f"{node.op_type} must have the same scale and zero point on all sides"
    for dtype, fixed in rule.fixed.items():
        scale, zero_point = results[0].scale, results[0].zero_point
        is_fixed = scale is not None and np.allclose(scale, fixed.scale, rtol=1e-6, atol=0)
        if results[0].dtype == dtype and not (is_fixed and (zero_point == fixed.zero_point).all()):
            wanted = f"scale 1/{1 / fixed.scale:g} and zero point {fixed.zero_point}"
            yield f"{node.op_type} must give {wanted}"
    is_wide = [grid.dtype.endswith("16") for grid in inputs]
    if rule.narrow_inputs and all(is_wide):
        yield f"{node.op_type} cannot take 16 bits on every input"
    if target.shifts and (positions := positions_of(*inputs, results[0])):
        bounds = operator_bounds(node.op_type, positions[:-1], positions[-1], target.shifts)
        yield from shift_faults(bounds)
