"""Where a finished model breaks a target's rules. It reads the graph alone, and trusts no plan."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import attribute, is_op, sole_consumer
from quantline.graph.interface import is_integer_operator, is_quantized
from quantline.graph.qdq import (
    Grid,
    grid_after,
    grid_before,
    grid_of,
    is_dequantizer,
    is_quantizer,
    known,
)
from quantline.graph.standardize import infer_shapes
from quantline.targets.layer_rules import (
    LAYER_TYPES,
    integer_operator_faults,
    layer_faults,
    one_type_fault,
    positions_of,
    scale_faults,
    shift_faults,
)
from quantline.targets.schema import OperatorRule, Target
from quantline.targets.shifts import is_swish, operator_bounds
from quantline.targets.support import support_faults, version_faults

_NAMED = 10  # nodes of each kind that a runtime lacks


def violations(model: ir.Model, target: Target) -> list[str]:
    """List the rules that the model breaks, and then what it uses that the runtime lacks."""
    return [*broken_rules(model, target), *unsupported(model, target)]


def broken_rules(model: ir.Model, target: Target) -> list[str]:
    """List each kind of fault, with the first node that has it. A float model has none."""
    if not is_quantized(model):
        return []
    nodes = model.graph.all_nodes()
    faults = [(n, fault) for n in nodes for fault in dict.fromkeys(_faults(n, target))]
    inputs = [v for v in model.graph.inputs if target.static_graph and not v.is_initializer()]
    loose = [value for value in inputs if value.shape is None or not _is_fixed(value.shape)]
    return _told([*faults, *((value, "has dynamic axes, which must be fixed") for value in loose)])


def unsupported(model: ir.Model, target: Target) -> list[str]:
    """List the versions, operators and types that the runtime lacks. This infers missing types."""
    if target.is_accelerator:
        infer_shapes(model)
    faults = list(support_faults(model, target))
    if not is_quantized(model):  # a quantized one has these among its broken rules
        faults += [
            (n, fault) for n in model.graph.all_nodes() for fault in _control_flow(n, target)
        ]
    return [*version_faults(model, target), *_told(faults, _NAMED)]


def _told(faults: Iterable[tuple[ir.Node | ir.Value, str]], named: int = 1) -> list[str]:
    found: dict[str, list[str]] = {}
    for item, fault in faults:
        label = item.name or (f"a {item.op_type}" if isinstance(item, ir.Node) else "")
        found.setdefault(fault, []).append(label)
    return [f"{listed(names, named)}: {fault}." for fault, names in found.items()]


def listed(names: Sequence[str], most: int = _NAMED) -> str:
    return ", ".join(names[:most]) + f" (and {len(names) - most} more)" * (len(names) > most)


def _control_flow(node: ir.Node, target: Target) -> Iterator[str]:
    if target.static_graph and is_op(node, "If", "Loop", "Scan"):
        yield f"{target.name} has no {node.op_type}"


def _is_fixed(shape: ir.Shape) -> bool:
    return all(isinstance(size, int) and size > 0 for size in shape)


def _faults(node: ir.Node, target: Target) -> Iterator[str]:
    yield from _control_flow(node, target)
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
    """Tell whether the node gives a norm's bias, or a MatMul's in the Add behind it."""
    norms = ("InstanceNormalization", "LayerNormalization")
    if any(is_op(reader, *norms) and index == 2 for reader, index in node.outputs[0].uses()):
        return True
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
    data = [node.inputs[p] for p in rule.positions(len(node.inputs))[is_op(node, "Where") :]]
    inputs = [grid for grid in map(grid_before, data) if grid and grid.scale is not None]
    ties = rule.keeps_scale or rule.shares_scale or rule.fixed
    through = () if ties else tuple(target.fused_activations)
    ends = [_past_factor(value) if target.approximates else value for value in node.outputs]
    results = [g for v in ends if (g := grid_after(v, through)) and g.scale is not None]
    applies = all(attribute(node, key, value) == value for key, value in rule.only_if.items())
    if len(inputs) < len(data) or not results or not applies:
        return  # it runs in float
    if target.approximates and is_op(node, "HardSwish", "Sigmoid"):
        yield f"{target.name} has {node.op_type} in integers only as a HardSigmoid"
    alike = [grid for index, grid in enumerate(inputs) if index not in rule.narrow_inputs]
    if target.one_type_per_node and len({grid.dtype for grid in (*alike, *results)}) > 1:
        yield one_type_fault(node)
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
        *read, result = positions
        yield from shift_faults(
            operator_bounds(node.op_type, read, result, target.shifts, is_swish(node))
        )


def _past_factor(value: ir.Value) -> ir.Value:
    """Skip the Mul by a float number with which XINT8 imitates the NPU's arithmetic."""
    mul = sole_consumer(value)
    factor = known(mul.inputs[1]) if mul and is_op(mul, "Mul") else None
    return mul.outputs[0] if mul and factor is not None and factor.size == 1 else value
