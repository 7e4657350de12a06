"""Resize: TFLite's own operator where that picks the same points, and one axis at a time if not."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from quantline.export.tflite.layout import View, channels_last
from quantline.export.tflite.products import fully_connected
from quantline.export.tflite.translation import BOTH_WIDTHS, Translation, Unwritable, setting
from quantline.export.tflite.weights import Weight
from quantline.export.tflite.windows import as_image, as_rank
from quantline.graph.editing import attribute
from quantline.signature import Array

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda points: np.ceil(points - 0.5),
    "round_prefer_ceil": lambda points: np.floor(points + 0.5),
}
# TFLite's options, with the coordinates and the rounding to the nearest pixel that they stand for.
_VARIANTS = (
    ({"alignCorners": False}, "asymmetric", "floor"),
    ({"halfPixelCenters": True}, "half_pixel", "round_prefer_ceil"),
    ({"alignCorners": True}, "align_corners", "round_prefer_ceil"),
)


def resize(t: Translation, node: ir.Node) -> View:
    builder, mode = t.builder, attribute(node, "mode", "nearest")
    x = t.moved(node.inputs[0]) if mode == "nearest" else t.first_operand(node, BOTH_WIDTHS)[0]
    matrices = _matrices(node, x.shape, mode)
    if matrices and x.rank in (3, 4) and min(matrices) > 1 and mode != "cubic":
        for options, coordinates, rounding in _VARIANTS:
            if all(_is_like(matrix, mode, coordinates, rounding) for matrix in matrices.values()):
                x = channels_last(builder, x)
                sizes = [len(matrices.get(a, range(x.shape[a]))) for a in range(2, x.rank)]
                image, sizes = as_image(builder, x.tensor), [1, *sizes][-2:]
                code = "RESIZE_NEAREST_NEIGHBOR" if mode == "nearest" else "RESIZE_BILINEAR"
                shape = (x.shape[0], *sizes, x.shape[1])
                y = builder.add(code, [image, builder.ints(sizes)], shape, **options)
                return x.of(as_rank(builder, y, x.rank))
    for axis, matrix in matrices.items():
        if mode == "nearest":
            x = x.of(builder.gathered(x.tensor, x.stored(axis), matrix.argmax(axis=1)))
            continue
        swap, grid = list(range(x.rank)), x.tensor.grid
        swap[axis], swap[-1] = swap[-1], swap[axis]
        weight = Weight.rounded(matrix) if grid else Weight(matrix.astype(np.float32))
        x = fully_connected(builder, x.transposed(swap), weight, None, grid)[0].transposed(swap)
    return x


def _matrices(node: ir.Node, shape: tuple[int, ...], mode: str) -> dict[int, Array]:
    """Return, for each axis that changes, each new pixel's weights over the old ones."""
    coordinates = attribute(node, "coordinate_transformation_mode", "half_pixel")
    is_plain = attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    if attribute(node, "antialias") or attribute(node, "exclude_outside") or not is_plain:
        raise Unwritable("TFLite resizes without antialias, exclude_outside or an aspect policy")
    axes = [axis % len(shape) for axis in attribute(node, "axes", range(len(shape)))]
    sizes, scales = setting(node, 3, "sizes"), setting(node, 2, "scales")
    rounding, found = attribute(node, "nearest_mode", "round_prefer_floor"), {}
    for position, axis in enumerate(axes):
        old = shape[axis]
        scale = sizes[position] / old if sizes else scales[position]
        new = sizes[position] if sizes else int(np.float32(old) * np.float32(scale))
        if scale != 1:
            points = _points(old, new, scale, coordinates)
            sharpness = attribute(node, "cubic_coeff_a", -0.75)
            found[axis] = _weights(points, old, mode, rounding, sharpness)
    return found


def _is_like(matrix: Array, mode: str, coordinates: str, rounding: str) -> bool:
    new, old = matrix.shape
    own = _weights(_points(old, new, new / old, coordinates), old, mode, rounding)
    return bool(np.allclose(matrix, own, atol=1e-4))


def _points(old: int, new: int, scale: float, coordinates: str) -> Array:
    """Return where each new pixel lies among the old ones."""
    steps, factor = np.arange(new, dtype=np.float32), np.float32(scale)
    if coordinates == "asymmetric":
        return steps / factor
    if coordinates == "align_corners":
        return steps * (old - 1) / max(new - 1, 1)
    if coordinates == "tf_half_pixel_for_nn":
        return (steps + 0.5) / factor
    if coordinates in ("half_pixel", "pytorch_half_pixel"):
        return ((steps + 0.5) / factor - 0.5) * (new > 1 or coordinates == "half_pixel")
    raise Unwritable(f"TFLite has no coordinates like {coordinates}")


def _weights(points: Array, old: int, mode: str, rounding: str, sharpness: float = 0) -> Array:
    if mode == "nearest":
        taps, weights = _ROUNDINGS[rounding](points)[:, None], np.ones((len(points), 1))
    else:
        taps = np.floor(points)[:, None] + np.arange(-1, 3)
        d, a = np.abs(taps - points[:, None]), sharpness
        near, far = ((a + 2) * d - a - 3) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4)  # Keys, 1981
        weights = np.where(d <= 1, near, far) if mode == "cubic" else np.maximum(0, 1 - d)
    matrix = np.zeros((len(points), old))
    rows = np.arange(len(points))[:, None]
    np.add.at(matrix, (rows, np.clip(taps, 0, old - 1).astype(int)), weights)
    return matrix
