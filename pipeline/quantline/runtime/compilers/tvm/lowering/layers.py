"""Translates convolutions and matrix products, to integer ones where both operands are 8-bit."""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import attribute, constant, is_op, operand
from quantline.graph.qdq import grid_before, real_constant, spread
from quantline.graph.windows import Window, windows_of
from quantline.runtime.compilers.tvm.lowering.grids import grid_at
from quantline.runtime.compilers.tvm.lowering.operators import (
    BYTES,
    FLOATS,
    Axis,
    Editor,
    Product,
    Sliding,
    dtype_of,
    inputs_of,
    is_formula,
    is_plain,
    shape_of,
    size_of,
)
from quantline.signature import Array

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger")
_INT32 = ir.DataType.INT32


@dataclass(frozen=True)
class _Operands:
    """A layer's input and weights. With `scales` the weights are integers, and `x` may be too."""

    x: ir.Value
    weights: Array  # [outputs, *taps, channels]; integers have their zero points taken off
    scales: Array | None = None  # of the sums, by output
    zero_point: int = 0

    @property
    def is_integer(self) -> bool:
        return self.x.dtype in BYTES


def translate_layers(editor: Editor) -> list[ir.Node]:
    """Return the quantized layers that are not computed from their 8-bit operands."""
    in_float = []
    for node in [node for node in editor.graph if is_op(node, *LAYERS)]:
        old, takes_integers = node.outputs[0], node.op_type == "MatMulInteger"
        dtypes = (*BYTES, _INT32) if takes_integers else FLOATS
        new = operands = None
        if all(is_plain(value, dtypes) for value in (*inputs_of(node), old)):
            operands = _stored_operands(node) if takes_integers else _operands(node)
            new = _translated(editor, node, operands)
        if new:
            old.replace_all_uses_with(new)
        is_quantized = takes_integers or all(map(_is_dequantized, inputs_of(node)[:2]))
        if is_quantized and not (new and operands and operands.is_integer):
            in_float.append(node)
    return in_float


def _is_dequantized(value: ir.Value) -> bool:
    return grid_before(value) is not None or is_formula(value.producer(), "Dequantize")


def _translated(editor: Editor, node: ir.Node, operands: _Operands | None) -> ir.Value | None:
    if operands is None:
        return _of_two_inputs(editor, node) if is_op(node, "MatMul", "MatMulInteger") else None
    if is_op(node, "Conv"):
        return _convolution(editor, node, operands)
    if is_op(node, "ConvTranspose"):
        return _transposed_convolution(editor, node, operands)
    if is_op(node, "MatMulInteger"):
        return _integer_product(editor, node, operands)
    if attribute(node, "transA", 0):
        operands = replace(operands, x=editor.transpose(operands.x, [1, 0]))
    result = _real_product(editor, node, operands)
    if (alpha := attribute(node, "alpha", 1)) != 1:
        result = editor.formula("Mul", result, alpha)
    if (bias := _bias(editor, node)) and (beta := attribute(node, "beta", 1)) != 1:
        bias = editor.formula("Mul", bias, beta)
    return editor.formula("Add", result, bias) if bias else result


def _weight_order(node: ir.Node, rank: int) -> list[int] | None:
    """Return the stored weight's axes in the order [outputs, *taps, channels]."""
    if is_op(node, "Conv"):
        return [0, *range(2, rank), 1]
    if is_op(node, "ConvTranspose"):
        return [1, *range(2, rank), 0]
    return None if rank != 2 else [0, 1] if attribute(node, "transB", 0) else [1, 0]


def _operands(node: ir.Node) -> _Operands | None:
    """Return None if the weights are not constant."""
    x, stored = inputs_of(node)[:2]
    order, real = _weight_order(node, len(shape_of(stored))), real_constant(stored)
    if order is None or real is None:
        return None
    in_float = _Operands(x, real.astype(dtype_of(x).numpy()).transpose(order))
    own, grid = grid_at(x.producer(), "Dequantize"), grid_before(stored)
    if grid is None or grid.values is None or grid.scale is None:
        return in_float
    scales = np.broadcast_to(spread(grid.scale, grid, real.shape), real.shape).transpose(order)
    first = scales[(slice(None), *[slice(1)] * (real.ndim - 1))]
    steps = grid.values.astype(np.int32) - spread(grid.zero_point, grid, real.shape).astype(
        np.int32
    )
    steps = steps.transpose(order)
    if (scales != first).any() or not _fits_bytes(steps):
        return in_float
    by_output = first.ravel().astype(float)
    if own and own.dtype in BYTES:
        return _Operands(inputs_of(x.producer())[0], steps, by_output * own.scale, own.zero_point)
    return _Operands(x, steps, by_output) if _as_int8(steps)[1] is None else in_float


def _stored_operands(node: ir.Node) -> _Operands | None:
    weights, zero_points = constant(operand(node, 1)), constant(operand(node, 3))
    if weights is None or weights.ndim != 2 or (operand(node, 3) and zero_points is None):
        return None
    steps = weights.astype(np.int32) - (0 if zero_points is None else zero_points)
    return _Operands(inputs_of(node)[0], steps.T, np.ones(())) if _fits_bytes(steps.T) else None


def _fits_bytes(steps: Array) -> bool:
    """Tell whether each output's weights span 8 bits, and its sums 32."""
    rows = steps.reshape(len(steps), -1)
    span = np.maximum(rows.max(1), 0) - np.minimum(rows.min(1), 0)
    return bool(span.max() <= 255 and 255 * np.abs(rows).sum(1, np.int64).max() < 2**31)


def _as_int8(steps: Array) -> tuple[Array, Array | None]:
    """Return weights that fit int8, and the zero points that this takes, if any."""
    rows = steps.reshape(len(steps), -1)
    zero_points = np.minimum(127 - rows.max(1), 0) + np.maximum(-128 - rows.min(1), 0)
    weights = (rows + zero_points[:, None]).astype(np.int8).reshape(steps.shape)
    return weights, zero_points if zero_points.any() else None


def _sums(
    editor: Editor, operands: _Operands, windows: tuple[Window, ...] = (), groups: int = 1
) -> ir.Value:
    x, weights, zero_points = operands.x, operands.weights, None
    is_integer, lead = operands.is_integer, shape_of(x)[: -1 - len(windows)]
    if operands.scales is not None:
        weights, zero_points = _as_int8(weights)
    shape = [*lead, *(window.count for window in windows), len(weights)]
    if not windows or not groups == len(weights) == shape_of(x)[-1]:
        product = Product(weights, windows, groups, is_integer, operands.zero_point, zero_points)
        return editor.add(product, [x], shape, _INT32 if is_integer else None)
    if is_integer:  # float32 holds a depthwise layer's few products, and their sum, exactly
        x = editor.formula("Dequantize", x, 1, operands.zero_point, dtype=ir.DataType.FLOAT)
    depthwise = Sliding("sum", windows, np.moveaxis(weights[..., 0], 0, -1), zero_points)
    return editor.add(depthwise, [x], shape)


def _real_product(
    editor: Editor,
    node: ir.Node,
    operands: _Operands,
    windows: tuple[Window, ...] = (),
    groups: int = 1,
) -> ir.Value:
    sums = _sums(editor, operands, windows, groups)
    if operands.scales is None:
        return sums
    return editor.formula("Mul", sums, operands.scales, dtype=node.outputs[0].dtype)


def _bias(editor: Editor, node: ir.Node) -> ir.Value | None:
    values = real_constant(operand(node, 2))
    return operand(node, 2) if values is None else editor.constant(values)


def _convolution(editor: Editor, node: ir.Node, operands: _Operands) -> ir.Value:
    windows = tuple(windows_of(node, shape_of(operands.x)[2:], operands.weights.shape[1:-1]))
    operands = replace(operands, x=editor.move_axis(operands.x, 1, -1))
    result = _real_product(editor, node, operands, windows, attribute(node, "group", 1))
    if bias := _bias(editor, node):
        result = editor.formula("Add", result, bias)
    return editor.move_axis(result, -1, 1)


def _transposed_convolution(editor: Editor, node: ir.Node, operands: _Operands) -> ir.Value | None:
    """Write it as a convolution with one set of outputs for each place within a stride."""
    (batch, outputs, *wanted), sizes = shape_of(node.outputs[0]), shape_of(operands.x)[2:]
    rank, weights = len(sizes), operands.weights
    strides, pads = attribute(node, "strides", [1] * rank), attribute(node, "pads", [0] * rank)
    is_usual = attribute(node, "group", 1) == 1 and {*attribute(node, "dilations", [1])} == {1}
    is_explicit = attribute(node, "auto_pad", "NOTSET") in ("NOTSET", "VALID")
    if not (is_usual and is_explicit) or "output_shape" in node.attributes or min(pads) < 0:
        return None
    windows = []
    for size, kernel, stride, pad, length in zip(
        sizes, weights.shape[1:-1], strides, pads, wanted, strict=False
    ):
        taps, count = math.ceil(kernel / stride), math.ceil((pad + length) / stride)
        windows.append(Window(size, taps, before=taps - 1, after=max(count - size, 0)))
    # Output stride·q + r is the sum over j of x[q − j]·weight[stride·j + r].
    grown = np.zeros_like(
        weights,
        shape=[outputs, *np.multiply([w.kernel for w in windows], strides), weights.shape[-1]],
    )
    grown[tuple(map(slice, weights.shape))] = weights
    places = [
        np.flip(
            grown[(slice(None), *map(slice, place, [None] * rank, strides))], (*range(1, 1 + rank),)
        )
        for place in np.ndindex(*strides)
    ]
    scales = None if operands.scales is None else np.tile(operands.scales, len(places))
    x = editor.move_axis(operands.x, 1, -1)
    operands = _Operands(x, np.concatenate(places), scales, operands.zero_point)
    counts = [window.count for window in windows]
    result = _real_product(editor, node, operands, tuple(windows))
    result = editor.reshape(result, [batch, *counts, *strides, outputs])
    paired = [axis + part for axis in range(1, 1 + rank) for part in (0, rank)]
    result = editor.transpose(result, [0, *paired, 2 * rank + 1])
    result = editor.reshape(result, [batch, *np.multiply(counts, strides).tolist(), outputs])
    crop = [Axis(axis, start) for axis, start in enumerate([0, *pads[:rank], 0])]
    result = editor.view(result, crop, [batch, *wanted, outputs])
    if bias := _bias(editor, node):
        result = editor.formula("Add", result, bias)
    return editor.move_axis(result, -1, 1)


def _integer_product(editor: Editor, node: ir.Node, operands: _Operands) -> ir.Value | None:
    """Take the input's zero point off afterwards, as it may be known only at run time."""
    sums, zero_point = _sums(editor, operands), operand(node, 2)
    if zero_point is None:
        return sums
    if size_of(zero_point) > 1:
        return None
    totals = editor.constant(operands.weights.sum(1), _INT32)
    return editor.formula("SubtractProduct", sums, editor.reshape(zero_point, []), totals)


def _of_two_inputs(editor: Editor, node: ir.Node) -> ir.Value | None:
    """Translate a product such as attention's, in float."""
    operands, result = inputs_of(node)[:2], node.outputs[0]
    if min(len(shape_of(value)) for value in operands) < 2:
        return None
    if is_op(node, "MatMul"):
        return editor.add(Product(None), operands, shape_of(result))
    zero_points = [operand(node, index) or editor.constant(0) for index in (2, 3)]
    if any(size_of(value) > 1 for value in zero_points):
        return None
    steps = [
        editor.formula("Dequantize", x, 1, editor.reshape(zero, []), dtype=ir.DataType.FLOAT)
        for x, zero in zip(operands, zero_points, strict=True)
    ]
    return editor.formula("Cast", editor.add(Product(None), steps, shape_of(result)), dtype=_INT32)
