"""Operators that move or pick values. They keep any grid, and mostly the stored order too."""

import math
from itertools import accumulate, pairwise

import numpy as np
import onnx_ir as ir

from quantline.export.tflite.builder import kind_of, with_size
from quantline.export.tflite.elementwise import combine, on_one_grid
from quantline.export.tflite.layout import (
    View,
    aligned,
    arranged,
    channels_last,
    reshaped,
    with_rank,
)
from quantline.export.tflite.translation import (
    Translation,
    grid_after,
    setting,
)
from quantline.export.tflite.weights import Weight, weight_of
from quantline.graph.editing import attribute
from quantline.graph.qdq import grid_before, real_constant
from quantline.quantize.grid import real_range
from quantline.signature import Array


def identity(t: Translation, node: ir.Node) -> View:
    return t.view(node.inputs[0])


def transpose(t: Translation, node: ir.Node) -> View:
    x = t.moved(node.inputs[0])
    return x.transposed(attribute(node, "perm", range(x.rank)[::-1]))


def reshape(t: Translation, node: ir.Node) -> View:
    x = t.moved(node.inputs[0])
    sizes = [size or x.shape[axis] for axis, size in enumerate(setting(node, 1, "shape", []))]
    rest = x.tensor.size // -math.prod(sizes)
    return reshaped(t.builder, x, [rest if size < 0 else size for size in sizes])


def flatten(t: Translation, node: ir.Node) -> View:
    x, axis = t.moved(node.inputs[0]), attribute(node, "axis", 1)
    return reshaped(t.builder, x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def squeeze(t: Translation, node: ir.Node) -> View:
    x, axes = t.moved(node.inputs[0]), setting(node, 1, "axes")
    shape = np.broadcast_to(0, x.shape).squeeze(axes and tuple(np.ravel(axes))).shape
    return reshaped(t.builder, x, shape)


def unsqueeze(t: Translation, node: ir.Node) -> View:
    x, axes = t.moved(node.inputs[0]), tuple(np.ravel(setting(node, 1, "axes")))
    return reshaped(t.builder, x, np.expand_dims(np.broadcast_to(0, x.shape), axes).shape)


def concat(t: Translation, node: ir.Node) -> View:
    views = aligned(t.builder, on_one_grid(t, node))
    axis = views[0].stored(attribute(node, "axis"))
    return views[0].of(t.builder.joined([view.tensor for view in views], axis))


def split(t: Translation, node: ir.Node) -> list[View]:
    builder, x, count = t.builder, t.moved(node.inputs[0]), len(node.outputs)
    axis = x.stored(attribute(node, "axis", 0))
    size = x.tensor.shape[axis]
    step = -(-size // count)
    sizes = setting(node, 1, "split") or [min(step, size - n * step) for n in range(count)]
    if len(set(sizes)) > 1:
        ends = pairwise(accumulate(sizes, initial=0))
        return [x.of(builder.sliced(x.tensor, {axis: range(*end)})) for end in ends]
    shapes, inputs = [with_size(x.tensor.shape, axis, step)] * count, [builder.ints(axis), x.tensor]
    parts = builder.add_with_results("SPLIT", inputs, shapes, kind_of(x.tensor), numSplits=count)
    return list(map(x.of, parts))


def slice_(t: Translation, node: ir.Node) -> View:
    x, starts, ends = t.moved(node.inputs[0]), setting(node, 1, "starts"), setting(node, 2, "ends")
    axes = setting(node, 3, "axes", range(len(starts)))
    steps = setting(node, 4, "steps", [1] * len(starts))
    ranges = {
        x.stored(axis): range(x.shape[axis])[start:end:step]
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True)
    }
    return x.of(t.builder.sliced(x.tensor, ranges))


def gather(t: Translation, node: ir.Node) -> View:
    builder, (source, chosen), axis = t.builder, node.inputs, attribute(node, "axis", 0)
    grid = grid_before(source)
    if axis == 0 and grid and grid.is_per_axis and (table := weight_of(source, 0)):
        return _looked_up(t, table, t.view(chosen))
    x = t.moved(source)
    axis %= x.rank
    if (indices := real_constant(chosen)) is not None:
        flat = indices.reshape(-1) % x.shape[axis]
        y = x.of(builder.gathered(x.tensor, x.stored(axis), flat))
        return reshaped(builder, y, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    data, picks = (arranged(builder, view).tensor for view in (x, t.view(chosen)))
    shape = (*x.shape[:axis], *picks.shape, *x.shape[axis + 1 :])
    return View.plain(builder.add("GATHER", [data, picks], shape, axis=axis))


def _looked_up(t: Translation, table: Weight, indices: View) -> View:
    """Dequantize only the rows that are looked up, each by its own scale."""
    builder, picks = t.builder, arranged(t.builder, indices).tensor

    def rows(values: Array) -> View:
        shape = (*picks.shape, *values.shape[1:])
        found = builder.add("GATHER", [builder.constant(values), picks], shape, axis=0)
        is_float = found.dtype == "float32"
        return View.plain(found if is_float else builder.add("CAST", [found], None, "float32"))

    if table.scale is None:
        return rows(table.values)
    scales = table.scale.reshape(-1, *[1] * (table.values.ndim - 1))
    return combine(builder, "MUL", [rows(table.values), rows(scales)])


def pad(t: Translation, node: ir.Node) -> View:
    builder, x, mode = t.builder, t.moved(node.inputs[0]), attribute(node, "mode", "constant")
    amounts, axes = setting(node, 1, "pads"), setting(node, 3, "axes", range(x.rank))
    fill = float(np.ravel(setting(node, 2, "value", 0))[0])
    if (grid := x.tensor.grid) and mode == "constant" and grid_after(node.outputs[0]) != grid:
        low, high = real_range(grid)
        x = x if low <= fill <= high else t.converted(x, None)
    ends = {x.stored(a): (amounts[n], amounts[n + len(axes)]) for n, a in enumerate(axes)}
    cuts = {a: range(max(0, -p), x.tensor.shape[a] + min(0, q)) for a, (p, q) in ends.items()}
    tensor = builder.sliced(x.tensor, cuts)
    pads = [(max(0, p), max(0, q)) for p, q in (ends.get(a, (0, 0)) for a in range(x.rank))]
    if mode == "constant":
        return x.of(builder.padded(tensor, pads, fill))
    if mode == "reflect":
        shape = [size + sum(pair) for size, pair in zip(tensor.shape, pads, strict=True)]
        return x.of(builder.add("MIRROR_PAD", [tensor, builder.ints(pads)], shape, mode=0))
    for axis, pair in enumerate(pads):
        tensor = builder.gathered(tensor, axis, np.pad(np.arange(tensor.shape[axis]), pair, mode))
    return x.of(tensor)


def tile(t: Translation, node: ir.Node) -> View:
    x = t.moved(node.inputs[0])
    if node.op_type == "Expand":
        shape = np.broadcast_shapes(x.shape, tuple(setting(node, 1, "shape", [])))
        x = with_rank(t.builder, x, len(shape))
        repeats = [new // old for new, old in zip(shape, x.shape, strict=True)]
    else:
        repeats = setting(node, 1, "repeats")
    stored = [repeats[axis] for axis in x.order]
    if set(stored) <= {1}:
        return x
    sizes = np.multiply(x.tensor.shape, stored).tolist()
    return x.of(t.builder.add("TILE", [x.tensor, t.builder.ints(stored)], sizes))


def depth_and_space(t: Translation, node: ir.Node) -> View:
    builder, block = t.builder, attribute(node, "blocksize")
    x = channels_last(builder, t.moved(node.inputs[0]))
    batch, depth, height, width = x.shape
    if node.op_type == "SpaceToDepth":
        code, shape = "SPACE_TO_DEPTH", (batch, depth * block**2, height // block, width // block)
        split, order = (batch, depth, shape[2], block, shape[3], block), (0, 3, 5, 1, 2, 4)
    else:
        code, shape = "DEPTH_TO_SPACE", (batch, depth // block**2, height * block, width * block)
        split, order = (batch, block, block, shape[1], height, width), (0, 3, 4, 1, 5, 2)
    if is_by_channel := attribute(node, "mode") == "CRD":
        split, order = (batch, shape[1], block, block, height, width), (0, 1, 4, 2, 5, 3)
    if is_by_channel or x.tensor.dtype == "int16":  # the kernels have neither
        return reshaped(builder, reshaped(builder, x, split).transposed(order), shape)
    return x.of(builder.add(code, [x.tensor], [shape[axis] for axis in x.order], blockSize=block))
