"""Gemm and MatMul."""

import numpy as np
import onnx_ir as ir

from quantline.export.tflite.builder import Builder
from quantline.export.tflite.elementwise import combine
from quantline.export.tflite.layout import View, arranged, reshaped, with_axis_last, with_rank
from quantline.export.tflite.subgraph import Operator, Tensor
from quantline.export.tflite.translation import BOTH_WIDTHS, Translation
from quantline.export.tflite.weights import Weight, weight_of
from quantline.graph.editing import attribute, is_op, operand, sole_consumer
from quantline.graph.qdq import real_constant
from quantline.quantize.plan import TensorPlan
from quantline.signature import Array


def gemm(t: Translation, node: ir.Node) -> View:
    result, offset = node.outputs[0], operand(node, 2)
    alpha, beta, flips = (
        attribute(node, *key) for key in (("alpha", 1), ("beta", 1), ("transB", 0))
    )
    x = t.view(node.inputs[0])
    x = x.with_last_two_swapped() if attribute(node, "transA") else x
    weight, bias = weight_of(node.inputs[1], 0 if flips else 1), real_constant(offset)
    if weight and alpha == 1 and (offset is None or _is_bias(bias, weight)):
        return _layer(t, x, weight, None if bias is None else bias * beta, result)
    if weight:
        y = fully_connected(t.builder, t.converted(x, None), weight, None, None)[0]
    else:
        other = t.converted(t.view(node.inputs[1]), None)
        other = other.with_last_two_swapped() if flips else other
        y = _batched(t.builder, t.converted(x, None), other, None)
    y = _scaled(t.builder, y, alpha)
    if offset is None:
        return y
    return combine(
        t.builder, "ADD", [y, _scaled(t.builder, t.converted(t.view(offset), None), beta)]
    )


def _scaled(builder: Builder, x: View, factor: float) -> View:
    constant = View.plain(builder.constant(np.array(factor, np.float32)))
    return x if factor == 1 else combine(builder, "MUL", [x, constant])


def matmul(t: Translation, node: ir.Node) -> View:
    (left, right), result = node.inputs, node.outputs[0]
    if _is_matrix(right) and (weight := weight_of(right, 1)):
        add = sole_consumer(result)
        others = [value for value in add.inputs if value is not result] if add else []
        bias = real_constant(others[0]) if is_op(add, "Add") and others else None
        if (
            add is None
            or bias is None
            or bias.ndim > t.view(left).rank
            or not _is_bias(bias, weight)
        ):
            return _layer(t, t.view(left), weight, None, result)
        t.views[add.outputs[0]] = y = _layer(t, t.view(left), weight, bias, add.outputs[0])
        return y
    if _is_matrix(left) and t.view(right).rank > 1 and (weight := weight_of(left, 0)):
        x = t.view(right).with_last_two_swapped()  # W · x = (xᵀ · Wᵀ)ᵀ
        return _layer(t, x, weight, None, result).with_last_two_swapped()
    (x, y), grid = t.operands([t.view(left), t.view(right)], result, BOTH_WIDTHS)
    rows, columns = x.shape[-2:-1], y.shape[-1:] if y.rank > 1 else ()
    y = y if columns else reshaped(t.builder, y, (*y.shape, 1))
    product = _batched(t.builder, with_rank(t.builder, x, 2), y, grid)
    return reshaped(t.builder, product, (*product.shape[:-2], *rows, *columns))


def _is_matrix(value: ir.Value | None) -> bool:
    return value is not None and value.shape is not None and len(value.shape) == 2


def _is_bias(array: Array | None, weight: Weight) -> bool:
    channels = len(weight.values)
    return array is not None and array.shape in ((), (1,), (channels,), (1, channels))


def _layer(t: Translation, x: View, weight: Weight, bias: Array | None, result: ir.Value) -> View:
    (x,), grid = t.operands([x], result, weight.types)
    bias = None if bias is None else np.broadcast_to(bias.reshape(-1), len(weight.values))
    y, t.fusable[result] = fully_connected(t.builder, x, weight, bias, grid)
    return y


def fully_connected(
    builder: Builder, x: View, weight: Weight, bias: Array | None, grid: TensorPlan | None
) -> tuple[View, Operator]:
    """Multiply the last axis by the weight's rows. Also return the operator that does so."""
    x, (channels, depth) = with_axis_last(builder, x, -1), weight.values.shape
    source, weight = _without_transpose(builder, x.tensor, weight)
    rows = source.size // depth
    lead: tuple[int, ...]
    if grid and weight.scale is not None and weight.scale.size > 1:
        # Older runtimes read only one scale of a FULLY_CONNECTED, and all of a convolution.
        lead, weight = (1, 1, rows), weight.rearranged(lambda w: w[:, None, None])
        code, options = "CONV_2D", {"padding": "VALID", "strideH": 1, "strideW": 1}
    else:
        code, lead, options = "FULLY_CONNECTED", (rows,), {"keepNumDims": False}
    source = builder.reshape(source, (*lead, depth))
    inputs = [
        source,
        weight.stored(builder, bool(grid)),
        weight.bias(builder, bias, source),
    ]
    y = builder.add(code, inputs, (*lead, channels), grid, **options)
    return x.of(builder.reshape(y, (*x.tensor.shape[:-1], channels))), builder.producers[y]


def _without_transpose(builder: Builder, x: Tensor, weight: Weight) -> tuple[Tensor, Weight]:
    """Reorder the weight's columns in place of a TRANSPOSE that only reorders each row of x."""
    maker, depth = builder.producers.get(x), x.shape[-1]
    if maker and maker.code == "RESHAPE":
        maker = builder.producers.get(maker.inputs[0])
    if maker is None or maker.code != "TRANSPOSE":
        return x, weight
    source, order = maker.inputs
    moved = np.arange(x.size).reshape(source.shape).transpose(np.asarray(order.data).tolist())
    taken = moved.reshape(-1, depth) - np.arange(0, x.size, depth)[:, None]
    if (taken != taken[0]).any() or taken.max() >= depth:
        return x, weight
    return source, weight.rearranged(lambda w: w[:, np.argsort(taken[0])])


def _batched(builder: Builder, x: View, y: View, grid: TensorPlan | None) -> View:
    rank = max(x.rank, y.rank)
    x, y = (with_rank(builder, view, rank) for view in (x, y))
    shape = (*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
    is_turned = y.stored(-1) < y.stored(-2)
    y = y.with_last_two_swapped() if is_turned else y
    inputs = [arranged(builder, view).tensor for view in (x, y)]
    return View.plain(builder.add("BATCH_MATMUL", inputs, shape, grid, adjY=is_turned))
