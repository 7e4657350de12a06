"""Translates ONNX's nodes without weights into the operators that have kernels."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Literal

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import attribute, constant, operand
from quantline.graph.qdq import along, grid_of, is_dequantizer, is_quantizer
from quantline.graph.windows import Window, windows_of
from quantline.runtime.compilers.tvm.formulas import FORMULAS
from quantline.runtime.compilers.tvm.lowering.operators import (
    BYTES,
    FLOATS,
    GRID_TYPES,
    Axis,
    Concat,
    Editor,
    Rows,
    Sliding,
    inputs_of,
    is_plain,
    shape_of,
    size_of,
)
from quantline.runtime.compilers.tvm.lowering.resizing import resize
from quantline.signature import Array

# Given the node and its first input, a rule returns the new results, or none to leave the node.
Rule = Callable[[Editor, ir.Node, ir.Value], list[ir.Value]]
_STORED = (*FLOATS, *GRID_TYPES, ir.DataType.INT32)


def translate(editor: Editor) -> None:
    for node in list(editor.graph):
        source, is_grid = operand(node, 0), is_quantizer(node) or is_dequantizer(node)
        rule = _RULES.get(node.op_type) if node.domain == "" or is_grid else None
        used = [value for value in node.outputs if value.uses()]
        if rule and source and all(is_plain(value, _STORED) for value in (source, *used)):
            for old, new in zip(node.outputs, rule(editor, node, source), strict=False):
                old.replace_all_uses_with(new)


def _formula(editor: Editor, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    operands = inputs_of(node)
    if not all(is_plain(value, FLOATS) for value in operands):
        return []
    if node.op_type in ("Max", "Min", "Sum"):
        return [reduce(partial(editor.formula, node.op_type.replace("Sum", "Add")), operands)]
    attributes = {name: found.value for name, found in node.attributes.items()}
    return [editor.formula(node.op_type, *operands, **attributes)]


def _clip(editor: Editor, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    if not all(is_plain(value, FLOATS) for value in inputs_of(node)):
        return []
    for index, name in enumerate(("Max", "Min"), 1):
        if bound := operand(node, index):
            x = editor.formula(name, x, bound)
    return [x]


def _power(editor: Editor, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    exponent = constant(operand(node, 1))
    if x.dtype not in FLOATS or exponent is None or exponent.size != 1:
        return []
    if exponent.item() not in (2, 3) or x.shape != node.outputs[0].shape:
        return []
    return [reduce(partial(editor.formula, "Mul"), [x] * int(exponent.item()))]


def _cast(editor: Editor, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    dtype = node.outputs[0].dtype
    return [editor.formula("Cast", x, dtype=dtype)] if dtype in FLOATS else []


def _grid(editor: Editor, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    """Translate Q or DQ, except that of a constant: the layer that reads it takes the integers."""
    grid, result, rank = grid_of(node), node.outputs[0], len(shape_of(x))
    real, integers = (x, result) if is_quantizer(node) else (result, x)
    if grid.values is not None or attribute(node, "block_size", 0):
        return []
    if real.dtype not in FLOATS or integers.dtype not in GRID_TYPES:
        return []
    parameters = []
    for value in (operand(node, 1), operand(node, 2) or editor.constant(0)):
        if value is None or not is_plain(value, _STORED):
            return []
        if (array := constant(value)) is not None:
            parameters.append(editor.constant(along(array, grid.axis, rank)))
        else:
            sizes = along(np.empty(size_of(value), bool), grid.axis, rank).shape
            parameters.append(editor.reshape(value, sizes))
    name = node.op_type.removesuffix("Linear")
    return [editor.formula(name, x, *parameters, dtype=result.dtype)]


def _dynamic_grid(editor: Editor, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    formula, row = editor.formula, editor.reshape(x, [size_of(x)])
    low, high = (editor.reshape(editor.add(Rows(k), [row], [1]), []) for k in ("min", "max"))
    low, high = formula("Min", low, 0), formula("Max", high, 0)
    scale = formula("Div", formula("Sub", high, low), 255)
    scale = formula("Max", scale, np.finfo(np.float32).tiny)  # all of x may be 0
    zero_point = formula("Quantize", formula("Neg", low), scale, 0, dtype=ir.DataType.UINT8)
    return [formula("Quantize", x, scale, zero_point, dtype=ir.DataType.UINT8), scale, zero_point]


def _batch_norm(editor: Editor, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    arrays = [array for array in map(constant, node.inputs[1:]) if array is not None]
    if len(arrays) != 4 or len(node.outputs) > 1:
        return []
    scale, bias, mean, variance = (along(a.astype(float), 1, len(shape_of(x))) for a in arrays)
    factor = scale / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
    return [editor.formula("Add", editor.formula("Mul", x, factor), bias - mean * factor)]


def _reshape(editor: Editor, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    return [editor.reshape(x, shape_of(node.outputs[0]))]


def _transpose(editor: Editor, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    rank = len(shape_of(x))
    return [editor.transpose(x, attribute(node, "perm") or range(rank)[::-1])]


def _slice(editor: Editor, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    starts, _, axes, steps = (constant(operand(node, index)) for index in range(1, 5))
    if starts is None or any(constant(value) is None for value in inputs_of(node)[1:]):
        return []
    view = [*map(Axis, range(len(shape_of(x))))]
    for index, start in enumerate(starts.tolist()):
        axis = (index if axes is None else int(axes[index])) % len(view)
        size, step = shape_of(x)[axis], 1 if steps is None else int(steps[index])
        start = min(max(start + size * (start < 0), 0), size - 1)
        view[axis] = Axis(axis, start, min(max(step, -size), size))
    return [editor.view(x, view, shape_of(node.outputs[0]))]


def _split(editor: Editor, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    if not all(is_plain(value, _STORED) for value in node.outputs):
        return []
    rank, start, parts = len(shape_of(x)), 0, []
    axis = attribute(node, "axis", 0) % rank
    for shape in map(shape_of, node.outputs):
        parts.append(editor.view(x, [Axis(a, start * (a == axis)) for a in range(rank)], shape))
        start += shape[axis]
    return parts


def _gather(editor: Editor, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    places, shape = constant(operand(node, 1)), shape_of(x)
    axis = attribute(node, "axis", 0) % len(shape)
    if places is None or places.min() < -shape[axis] or places.max() >= shape[axis]:
        return []
    table = tuple((places.ravel() % shape[axis]).tolist())
    axes = [Axis(a, table=table if a == axis else None) for a in range(len(shape))]
    chosen = editor.view(x, axes, [*shape[:axis], len(table), *shape[axis + 1 :]])
    return [editor.reshape(chosen, shape_of(node.outputs[0]))]


def _concat(editor: Editor, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    if not all(is_plain(value, _STORED) for value in node.inputs):
        return []
    shape = shape_of(node.outputs[0])
    return [editor.add(Concat(attribute(node, "axis") % len(shape)), inputs_of(node), shape)]


def _pool(editor: Editor, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    is_max, (batch, channels, *sizes) = "Max" in node.op_type, shape_of(x)
    windows = tuple(windows_of(node, sizes, attribute(node, "kernel_shape", sizes)))
    counts = [window.count for window in windows]
    if any(value.uses() for value in node.outputs[1:]) or x.dtype not in (*FLOATS, *BYTES):
        return []
    if not sizes or shape_of(node.outputs[0]) != (batch, channels, *counts):
        return []
    pool = Sliding("max" if is_max else "sum", windows)
    result = editor.add(pool, [editor.move_axis(x, 1, -1)], [batch, *counts, channels])
    if not is_max:
        counts_padding = bool(attribute(node, "count_include_pad", 0))
        taps = reduce(np.multiply.outer, [_taps(window, counts_padding) for window in windows])
        divisor = taps.flat[0] if taps.min() == taps.max() else taps[..., None]
        result = editor.formula("Div", result, divisor)
    return [editor.move_axis(result, -1, 1)]


def _taps(window: Window, counts_padding: bool) -> Array:
    """Count the values that each position's average is of."""
    starts = np.arange(window.count)[:, None] * window.stride - window.before
    places = starts + np.arange(window.kernel) * window.dilation
    low, high = -window.before * counts_padding, window.size + window.after * counts_padding
    return np.asarray(((places >= low) & (places < high)).sum(1))


def _softmax(editor: Editor, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    moved = editor.move_axis(x, axis := attribute(node, "axis", -1), -1)
    return [editor.move_axis(editor.add(Rows("softmax"), [moved], shape_of(moved)), -1, axis)]


def _layer_norm(editor: Editor, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    if len(node.outputs) > 1 or not all(is_plain(value, FLOATS) for value in inputs_of(node)):
        return []
    rows = Rows("normalize", attribute(node, "epsilon", 1e-5))
    shape, first = shape_of(x), attribute(node, "axis", -1)
    flat = editor.reshape(x, [*shape[:first], math.prod(shape[first:])])
    result = editor.reshape(editor.add(rows, [flat], shape_of(flat)), shape)
    for name, value in zip(("Mul", "Add"), inputs_of(node)[1:], strict=False):
        result = editor.formula(name, result, value)
    return [result]


def _reduce(
    kind: Literal["sum", "max", "min"], editor: Editor, node: ir.Node, x: ir.Value
) -> list[ir.Value]:
    shape, given = shape_of(x), constant(operand(node, 1))
    named = attribute(node, "axes", []) if given is None else given.tolist()
    if x.dtype not in FLOATS or not shape or (operand(node, 1) and given is None):
        return []
    if not named and attribute(node, "noop_with_empty_axes", 0):
        return [x]
    axes = sorted({axis % len(shape) for axis in named or range(len(shape))})
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    sizes, count = [shape[axis] for axis in kept], math.prod(shape[axis] for axis in axes)
    if kind == "sum" and kept == [0, 1] and len(axes) > 1:  # a global pool, written as a mean
        pool = Sliding(kind, tuple(Window(size, size) for size in shape[2:]))
        result = editor.add(
            pool, [editor.move_axis(x, 1, -1)], [sizes[0], *[1] * len(axes), sizes[1]]
        )
    else:
        rows = editor.reshape(editor.transpose(x, [*kept, *axes]), [*sizes, count])
        result = editor.add(Rows(kind), [rows], [*sizes, 1])
    if node.op_type == "ReduceMean":
        result = editor.formula("Div", result, count)
    return [editor.reshape(result, shape_of(node.outputs[0]))]


_RULES: dict[str, Rule] = {
    **dict.fromkeys([*FORMULAS, "Sum"], _formula),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _grid),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _reshape),
    **dict.fromkeys(("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"), _pool),
    **dict.fromkeys(("ReduceSum", "ReduceMean"), partial(_reduce, "sum")),
    "ReduceMax": partial(_reduce, "max"),
    "ReduceMin": partial(_reduce, "min"),
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Clip": _clip,
    "Concat": _concat,
    "DynamicQuantizeLinear": _dynamic_grid,
    "Gather": _gather,
    "LayerNormalization": _layer_norm,
    "Pow": _power,
    "Resize": resize,
    "Slice": _slice,
    "Softmax": _softmax,
    "Split": _split,
    "Transpose": _transpose,
}
