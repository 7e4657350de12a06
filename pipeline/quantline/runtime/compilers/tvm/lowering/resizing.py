"""Translates Resize: to a view that repeats, or to weighted sums of views along each axis."""

from functools import partial, reduce

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from quantline.graph.editing import attribute, constant, operand
from quantline.graph.qdq import along
from quantline.runtime.compilers.tvm.lowering.operators import (
    FLOATS,
    Axis,
    Editor,
    shape_of,
)
from quantline.signature import Array

# The modes in which enlarging by a whole factor repeats each pixel.
_REPEATING_MODES = {
    ("asymmetric", "floor"),
    *(
        (coordinates, rounding)
        for coordinates in ("half_pixel", "pytorch_half_pixel")
        for rounding in ("round_prefer_floor", "round_prefer_ceil")
    ),
}
_BY_SCALE = ("asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_BY_SIZE = "align_corners"


def resize(editor: Editor, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    coordinates = attribute(node, "coordinate_transformation_mode", "half_pixel")
    shape, given = shape_of(node.outputs[0]), constant(operand(node, 2))
    factors = np.divide(shape, shape_of(x))
    scales = factors.copy()
    if given is not None and given.size and coordinates in _BY_SCALE:
        scales[list(attribute(node, "axes", range(len(shape))))] = given
    # TVM takes the ratio of the sizes, which is not the scale where a size was rounded down.
    is_rounded = not np.allclose(scales, factors, rtol=1e-6, atol=0)
    if attribute(node, "mode", "nearest") == "nearest" and not is_rounded:
        mode = coordinates, attribute(node, "nearest_mode", "round_prefer_floor")
        if mode not in _REPEATING_MODES or (scales % 1).any():
            return []
        return [editor.view(x, [Axis(a, repeat=int(n)) for a, n in enumerate(scales)], shape)]
    is_stretched = attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    if x.dtype not in FLOATS or not is_stretched or coordinates not in (*_BY_SCALE, _BY_SIZE):
        return []
    for axis in np.flatnonzero(scales != 1).tolist():
        scale = scales[axis] if is_rounded else None
        x = _mixed(editor, x, axis, _matrix(node, shape_of(x)[axis], shape[axis], scale))
    return [x]


def _matrix(node: ir.Node, size: int, wanted: int, scale: float | None) -> Array:
    """Resizing is linear along each axis, so its matrix is the identity, resized."""
    options = {name: found.value for name, found in node.attributes.items() if name != "axes"}
    inputs = ["x", "", "scales"] if scale else ["x", "", "", "sizes"]
    alone = ReferenceEvaluator(onnx.helper.make_node("Resize", inputs, ["y"], **options))
    feed = {"x": np.eye(size, dtype=np.float32), "sizes": np.array([wanted, size])}
    (matrix,) = alone.run(None, feed | {"scales": np.array([scale or 1, 1], np.float32)})
    return np.asarray(matrix)


def _mixed(editor: Editor, x: ir.Value, axis: int, matrix: Array) -> ir.Value:
    """Multiply one axis by a matrix that has a few weights in each row."""
    rank, taps = len(shape_of(x)), max(np.count_nonzero(matrix, axis=1).max(), 1)
    shape = [*shape_of(x)[:axis], len(matrix), *shape_of(x)[axis + 1 :]]
    terms = []
    for places in np.argsort(matrix == 0, axis=1, kind="stable")[:, :taps].T:
        axes = [Axis(a, table=tuple(places.tolist()) if a == axis else None) for a in range(rank)]
        weights = along(matrix[np.arange(len(matrix)), places], axis, rank)
        terms.append(editor.formula("Mul", editor.view(x, axes, shape), weights))
    return reduce(partial(editor.formula, "Add"), terms)
