"""Pools and reductions."""

import math

import numpy as np
import onnx_ir as ir

from quantline.export.tflite.builder import Builder, kind_of, with_size
from quantline.export.tflite.elementwise import combine
from quantline.export.tflite.grids import holding, in_type
from quantline.export.tflite.layout import View, channels_last, reshaped, with_axis_last
from quantline.export.tflite.subgraph import Tensor
from quantline.export.tflite.translation import (
    BOTH_WIDTHS,
    ONLY_FLOAT,
    Translation,
    Unwritable,
    setting,
)
from quantline.export.tflite.windows import padding_for
from quantline.graph.editing import attribute
from quantline.graph.windows import Window, windows_of
from quantline.signature import Array

REDUCTIONS = {
    "GlobalAveragePool": "MEAN",
    "GlobalMaxPool": "REDUCE_MAX",
    "ReduceMax": "REDUCE_MAX",
    "ReduceMean": "MEAN",
    "ReduceMin": "REDUCE_MIN",
    "ReduceProd": "REDUCE_PROD",
    "ReduceSum": "SUM",
}
_LOWEST = float(np.finfo(np.float32).min)


def pool(t: Translation, node: ir.Node) -> View:
    builder, is_max = t.builder, node.op_type == "MaxPool"
    if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        raise Unwritable("TFLite's pools give no indices")
    x = t.moved(node.inputs[0]) if is_max else t.first_operand(node, BOTH_WIDTHS)[0]
    if x.tensor.grid and x.rank > 4 and not is_max:  # so that only the last step rounds to 8 bits
        x = t.converted(x, in_type(x.tensor.grid, "int16"))
    x = channels_last(builder, x)
    windows = windows_of(node, x.shape[2:], tuple(attribute(node, "kernel_shape")))
    if any(window.dilation > 1 for window in windows):
        raise Unwritable("TFLite's pools have no dilation")
    counts_pads = bool(attribute(node, "count_include_pad"))
    tensor, plane = x.tensor, [Window(1), *windows][-2:]
    tensor = builder.reshape(
        tensor, (-(-tensor.size // _area(plane, x)), *_sizes(plane), x.shape[1])
    )
    tensor = _pool_2d(builder, tensor, plane, is_max, counts_pads)
    if len(windows) == 3:  # a box is pooled one plane at a time, then across the planes
        across = [windows[0], Window(math.prod(tensor.shape[1:3]))]
        tensor = builder.reshape(tensor, (x.shape[0], *_sizes(across), x.shape[1]))
        tensor = _pool_2d(builder, tensor, across, is_max, counts_pads)
    return x.of(builder.reshape(tensor, (x.shape[0], *(w.count for w in windows), x.shape[1])))


def _sizes(windows: list[Window]) -> list[int]:
    return [window.size for window in windows]


def _area(windows: list[Window], x: View) -> int:
    return math.prod(_sizes(windows)) * x.shape[1]


def _pool_2d(
    builder: Builder, x: Tensor, windows: list[Window], is_max: bool, counts_pads: bool
) -> Tensor:
    rows, columns = windows
    factors = np.outer(*(window.kernel / _divisors(window, counts_pads) for window in windows))
    is_same = all(window.is_same for window in windows) and not counts_pads
    is_exact = is_max or is_same or (factors == 1).all()
    if x.grid and not is_exact:  # the factors would enlarge an 8-bit average's rounding error
        x = builder.converted(x, in_type(x.grid, "int16"))
    maker = builder.producers.get(x)
    is_rectified = maker and maker.options.get("fusedActivationFunction") in ("RELU", "RELU6")
    fill = _LOWEST if is_max and not is_rectified else 0
    x, padding = padding_for(builder, x, windows, fill, not counts_pads)
    y = builder.add(
        "MAX_POOL_2D" if is_max else "AVERAGE_POOL_2D",
        [x],
        (x.shape[0], rows.count, columns.count, x.shape[3]),
        padding=padding,
        strideH=rows.stride,
        strideW=columns.stride,
        filterHeight=rows.kernel,
        filterWidth=columns.kernel,
    )
    if is_exact:
        return y
    # The kernel has counted all the zeros that were padded, and ONNX counts fewer.
    stored = builder.constant(factors.astype(np.float32)[None, :, :, None])
    stored = builder.converted(stored, y.grid and holding(factors, y.dtype))
    return combine(builder, "MUL", [View.plain(y), View.plain(stored)], kind_of(y)).tensor


def _divisors(window: Window, counts_pads: bool) -> Array:
    starts = np.arange(window.count) * window.stride - window.before
    low, high = (-window.before, window.size + window.after) if counts_pads else (0, window.size)
    return np.asarray(np.minimum(starts + window.kernel, high) - np.maximum(starts, low))


def reduction(t: Translation, node: ir.Node) -> View:
    code = REDUCTIONS[node.op_type]
    if code in ("REDUCE_MAX", "REDUCE_MIN"):
        x, grid = t.moved(node.inputs[0]), None
    else:
        x, grid = t.first_operand(node, ONLY_FLOAT if code == "REDUCE_PROD" else BOTH_WIDTHS)
    axes = range(2, x.rank) if node.op_type.startswith("Global") else setting(node, 1, "axes")
    if not axes and attribute(node, "noop_with_empty_axes"):
        return x
    axes = {axis % x.rank for axis in axes or range(x.rank)}
    y = x
    if stored := sorted(x.stored(axis) for axis in axes if x.shape[axis] > 1):
        shape = [1 if axis in stored else size for axis, size in enumerate(x.tensor.shape)]
        inputs = [x.tensor, t.builder.ints(stored)]
        y = x.of(t.builder.add(code, inputs, shape, grid, keepDims=True))
    return y if attribute(node, "keepdims", 1) else _without(t.builder, y, axes)


def position_of_extreme(t: Translation, node: ir.Node) -> View:
    if attribute(node, "select_last_index"):
        raise Unwritable("TFLite gives the first index of a tie")
    builder, x = t.builder, t.moved(node.inputs[0])
    x = t.converted(x, None) if x.tensor.dtype == "int16" else x
    axis = attribute(node, "axis", 0) % x.rank
    at, code = x.stored(axis), "ARG_MAX" if node.op_type == "ArgMax" else "ARG_MIN"
    shape, int64 = x.tensor.shape[:at] + x.tensor.shape[at + 1 :], 4  # the schema's TensorType
    found = builder.add(code, [x.tensor, builder.ints(at)], shape, "int64", outputType=int64)
    y = x.of(builder.reshape(found, with_size(x.tensor.shape, at, 1)))
    return y if attribute(node, "keepdims", 1) else _without(builder, y, {axis})


def top_k(t: Translation, node: ir.Node) -> list[View]:
    if not attribute(node, "largest", 1):
        raise Unwritable("TFLite finds only the largest values")
    builder, (count,) = t.builder, setting(node, 1, "k")
    x = with_axis_last(builder, t.moved(node.inputs[0]), attribute(node, "axis", -1))
    shape, inputs = (*x.tensor.shape[:-1], count), [x.tensor, builder.ints(count)]
    values, places = builder.add_with_results("TOPK_V2", inputs, [shape] * 2, kind_of(x.tensor))
    places.dtype, places.grid = "int32", None
    return [x.of(values), x.of(builder.add("CAST", [places], None, "int64"))]


def _without(builder: Builder, x: View, axes: set[int]) -> View:
    return reshaped(builder, x, [size for axis, size in enumerate(x.shape) if axis not in axes])
