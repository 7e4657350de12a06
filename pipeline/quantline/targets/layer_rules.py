"""A target's rules for the weights and the bias of a quantized layer."""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import is_op, operand, sole_consumer
from quantline.graph.layers import is_depthwise, weight_order
from quantline.graph.qdq import Grid, grid_after, grid_before, known
from quantline.signature import Array
from quantline.targets.schema import Target
from quantline.targets.shifts import Bound, bias_bound, feeds_leaky_relu, layer_bound, position

LAYER_TYPES = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Gather")
# The float operator that each stands for, and the position of its weight.
_INTEGER_LAYERS = {
    "QLinearConv": ("Conv", 3),
    "ConvInteger": ("Conv", 1),
    "QGemm": ("Gemm", 3),
    "QLinearMatMul": ("MatMul", 3),
    "MatMulInteger": ("MatMul", 1),
    "MatMulIntegerToFloat": ("MatMul", 1),
    "DynamicQuantizeMatMul": ("MatMul", 1),
}


def layer_faults(node: ir.Node, target: Target) -> Iterator[str]:
    source, weight = grid_before(node.inputs[0]), grid_before(operand(node, 1))
    if source is None or weight is None or weight.values is None or weight.scale is None:
        return  # only its weights are stored as integers, and any runtime can fold that
    if source.values is not None or source.is_per_axis:
        return
    yield from _weight_faults(node, weight, target)
    if source.dtype.endswith("int8"):
        yield from _pair_faults(node, node.op_type, weight.values, target)
    last, bias_value = _bias_of(node)
    bias = grid_before(bias_value)
    result = grid_after(last.outputs[0], tuple(target.fused_activations))
    if target.one_type_per_node and result and result.dtype != source.dtype:
        yield one_type_fault(node)
    if bias_value is not None and "any_bias" not in target.accepts:
        yield from _bias_faults(bias, source, weight, target)
    if target.shifts and result and (found := positions_of(source, weight, result)):
        product = found[0] + found[1]
        bounds = [layer_bound(product, found[2], target.shifts)]
        for bias_position in positions_of(bias) if bias else ():
            is_leaky = feeds_leaky_relu(last.outputs[0])
            bounds.append(bias_bound(product, found[2], bias_position, target.shifts, is_leaky))
        yield from shift_faults(bounds)


def one_type_fault(node: ir.Node) -> str:
    return f"{node.op_type} must have one type on all sides, with a Q/DQ pair to convert"


def integer_operator_faults(node: ir.Node, target: Target) -> Iterator[str]:
    if node.op_type in _INTEGER_LAYERS:
        op_type, index = _INTEGER_LAYERS[node.op_type]
        if (weight := known(operand(node, index))) is not None:
            yield from _pair_faults(node, op_type, weight, target)


def scale_faults(scale: Array, power_of_two: bool, kind: str) -> Iterator[str]:
    if not (np.isfinite(scale).all() and (scale > 0).all()):
        yield f"{kind} scales must be finite and positive"
    elif power_of_two and (np.frexp(scale)[0] != 0.5).any():
        yield f"{kind} scales must be powers of two"


def positions_of(*grids: Grid) -> list[int]:
    """Return p for each grid's scale 2⁻ᵖ, or nothing unless each has one usable scale."""
    scales = [g.scale.item() for g in grids if g.scale is not None and g.scale.size == 1]
    usable = len(scales) == len(grids) and all(0 < scale < np.inf for scale in scales)
    return list(map(position, scales)) if usable else []


def shift_faults(bounds: Iterable[Bound]) -> Iterator[str]:
    return (f"the {b.label} must be from {b.low} to {b.high}" for b in bounds if not b.holds)


def pairs_saturate(node: ir.Node, op_type: str, weight: Array) -> bool:
    """Tell whether a layer's int8 weight can saturate a kernel on x86 without VNNI."""
    if is_depthwise(node, op_type, weight):
        return False  # these kernels widen first
    order = weight_order(node, op_type, weight.ndim)
    return rows_saturate(weight.transpose(order).reshape(weight.shape[order[0]], -1))


def rows_saturate(rows: Array) -> bool:
    """Tell whether 255 × (w₁ + w₂) overflows 16 bits for any pair of neighbours in a row."""
    return bool(np.abs(rows[:, :-1:2].astype(np.int16) + rows[:, 1::2]).max(initial=0) > 128)


def _weight_faults(node: ir.Node, weight: Grid, target: Target) -> Iterator[str]:
    assert weight.values is not None
    assert weight.scale is not None
    rules, lenient = target.weights, "any_weights" in target.accepts
    types = ("int8", *rules.others, *["uint8"] * lenient)
    if weight.dtype not in types:
        yield f"weights must be {' or '.join(dict.fromkeys(types))}, not {weight.dtype}"
    elif not lenient and (weight.zero_point != 128 * (weight.dtype == "uint8")).any():
        yield "weights must be symmetric"
    elif rules.narrow and weight.values.min() == -128:
        yield "weights must lie from -127 to 127"
    yield from scale_faults(weight.scale, rules.power_of_two, "weight")
    if weight.is_per_axis and not rules.may_be_per_channel:
        yield "weights must have one scale, not one for each channel"
    elif weight.is_per_axis and weight.scale.ndim == 1:
        rank = weight.values.ndim
        if weight.axis % rank != weight_order(node, node.op_type, rank)[0]:
            yield "a weight's scales must run along its output channels"


def _pair_faults(node: ir.Node, op_type: str, weight: Array, target: Target) -> Iterator[str]:
    if target.weights.limit_pairs != "always" or weight.dtype != np.int8 or weight.ndim < 2:
        return
    if pairs_saturate(node, op_type, weight):
        yield "neighbouring weights sum to over 128, which saturates on x86 without VNNI"


def _bias_of(node: ir.Node) -> tuple[ir.Node, ir.Value | None]:
    """Return the node that adds a layer's bias, and the bias."""
    add = sole_consumer(node.outputs[0])
    if node.op_type != "MatMul":
        return node, operand(node, 2)
    for value in add.inputs if add and is_op(add, "Add") else ():
        grid = grid_before(value)
        if add and grid and grid.values is not None:
            return add, value
    return node, None


def _bias_faults(bias: Grid | None, source: Grid, weight: Grid, target: Target) -> Iterator[str]:
    wanted = target.weights.bias
    if (dtype := bias.dtype if bias else "float32") != wanted:
        yield f"the bias must be {wanted}, not {dtype}"
    elif bias and bias.scale is not None and source.scale is not None and weight.scale is not None:
        yield from scale_faults(bias.scale, target.weights.power_of_two, "bias")
        product = (source.scale * weight.scale).ravel()
        size = max(bias.scale.size, product.size)
        same = np.allclose(np.resize(bias.scale, size), np.resize(product, size), rtol=1e-4, atol=0)
        if wanted == "int32" and not same:
            yield "the bias's scale must be the input's times the weight's"
