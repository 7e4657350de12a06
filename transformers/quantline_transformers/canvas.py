"""Placing an HWC image on a canvas of another shape, without stretching it."""

import math
from typing import Literal

import numpy as np

from quantline_transformers.base import Array, Transformer, one_of, register
from quantline_transformers.interpolation import opencv_resize, opencv_source
from quantline_transformers.levels import cast, is_unit_scale
from quantline_transformers.sizes import Size, fitted, height_width, image_size, length


def _padded(data: Array, size: tuple[int, int], value: float, centred: bool) -> Array:
    height, width = data.shape[:2]
    top, left = ((size[0] - height) // 2, (size[1] - width) // 2) if centred else (0, 0)
    canvas = np.full(size + data.shape[2:], value, np.float32)
    canvas[top : top + height, left : left + width] = data
    return canvas


@register
class PadResizeTransformer(Transformer):
    """Letterbox: fits the image inside `target_size`, and fills the rest with `pad_value`."""

    def __init__(
        self,
        target_size: Size,
        pad_value: float = 127,
        pad_position: Literal["boundary", "bottom_right"] = "boundary",
    ) -> None:
        self.size = height_width("target_size", target_size)
        if not math.isfinite(pad_value):
            raise ValueError(f"pad_value is {pad_value}; give a gray level, such as 127.")
        self.pad_value = pad_value
        position = one_of("pad_position", pad_position, "boundary", "bottom_right")
        self.centred = position == "boundary"

    def run_transform(self, data: Array) -> Array:
        resized = opencv_resize(data, fitted(image_size(data), self.size))
        # A level above 1 is meant on 0–255, so a 0–1 image gets the same gray on its own scale.
        rescale = self.pad_value > 1 and is_unit_scale(data)
        return _padded(resized, self.size, self.pad_value / (255 if rescale else 1), self.centred)


@register
class PadTransformer(Transformer):
    """Scales the long side to `target_size`, then adds zeros to a multiple of `size_divisor`."""

    def __init__(self, size_divisor: int = 128, target_size: int = 512) -> None:
        self.divisor = length("size_divisor", size_divisor)
        self.long_size = length("target_size", target_size)

    def run_transform(self, data: Array) -> Array:
        size = fitted(image_size(data), (self.long_size, self.long_size))
        height, width = (side + -side % self.divisor for side in size)
        return _padded(opencv_resize(data, size), (height, width), 0, centred=False)


@register
class WarpAffineTransformer(Transformer):
    """Centres the image in `input_shape`, at `scale` times the size at which it just fits."""

    def __init__(self, input_shape: Size, scale: float = 1.0) -> None:
        self.size = height_width("input_shape", input_shape)
        if not 0 < scale < math.inf:
            raise ValueError(f"scale is {scale}; give a positive number, 1 to fit the whole image.")
        self.scale = scale

    def run_transform(self, data: Array) -> Array:
        import cv2

        (height, width), (rows, columns) = image_size(data), self.size
        zoom = self.scale * min(rows / height, columns / width)
        # x ↦ zoom · (x − old centre) + new centre; the centre of n pixels is (n − 1) / 2
        matrix = np.array(
            [
                [zoom, 0, (columns - 1 - zoom * (width - 1)) / 2],
                [0, zoom, (rows - 1 - zoom * (height - 1)) / 2],
            ]
        )
        warped = cv2.warpAffine(opencv_source(data), matrix, (columns, rows))
        return cast(warped.reshape(self.size + data.shape[2:]), np.float32)
