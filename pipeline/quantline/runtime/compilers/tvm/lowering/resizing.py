"""Translates the kinds of Resize that are a view, or that TVM would get wrong."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from quantline.graph.editing import attribute, constant, operand
from quantline.runtime.compilers.tvm.lowering.operators import (
    FLOATS,
    Axis,
    Editor,
    Product,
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


def resize(editor: Editor, node: ir.Node, x: ir.Value) -> list[ir.Value]:
    coordinates = attribute(node, "coordinate_transformation_mode", "half_pixel")
    shape, given = shape_of(node.outputs[0]), constant(operand(node, 2))
    scales = factors = np.divide(shape, shape_of(x))
    if given is not None and given.size:
        scales = factors.copy()
        scales[list(attribute(node, "axes", range(len(shape))))] = given
    # TVM takes the ratio of the sizes, which is not the scale where a size was rounded down.
    is_rounded = not np.allclose(scales, factors, rtol=1e-6, atol=0)
    if is_rounded and x.dtype in FLOATS and coordinates in _BY_SCALE:
        for axis in np.flatnonzero(scales != 1).tolist():
            weights = _interpolation(node, shape_of(x)[axis], scales[axis])
            rows = editor.move_axis(x, axis, -1)
            rows = editor.add(Product(weights), [rows], [*shape_of(rows)[:-1], len(weights)])
            x = editor.move_axis(rows, -1, axis)
        return [x]
    mode = coordinates, attribute(node, "nearest_mode", "round_prefer_floor")
    repeats = attribute(node, "mode", "nearest") == "nearest" and mode in _REPEATING_MODES
    if not repeats or (scales % 1).any():
        return []
    return [editor.view(x, [Axis(a, repeat=int(n)) for a, n in enumerate(scales)], shape)]


def _interpolation(node: ir.Node, size: int, scale: float) -> Array:
    """Resizing is linear along each axis, so its matrix is the identity, resized."""
    options = {name: found.value for name, found in node.attributes.items() if name != "axes"}
    alone = onnx.helper.make_node("Resize", ["x", "", "scales"], ["y"], **options)
    feed = {"x": np.eye(size, dtype=np.float32), "scales": np.array([scale, 1], np.float32)}
    return np.asarray(ReferenceEvaluator(alone).run(None, feed)[0])  # type: ignore[index]
