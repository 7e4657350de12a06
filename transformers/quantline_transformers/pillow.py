"""Resizing and cropping HWC arrays with Pillow."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from quantline_transformers.base import Array, Transformer, register
from quantline_transformers.interpolation import PILLOW, Interpolation, constant_for
from quantline_transformers.sizes import Size, height_width, image_size, scaled

if TYPE_CHECKING:
    from PIL.Image import Image


def _by_channel(data: Array, operation: Callable[["Image"], "Image"]) -> Array:
    """Apply to each channel: Pillow has only one-channel floats, and takes a fourth for alpha."""
    from PIL.Image import fromarray

    source = data if data.dtype == np.uint8 else data.astype(np.float32, copy=False)
    planes = np.moveaxis(np.atleast_3d(source), 2, 0)
    results = [np.asarray(operation(fromarray(plane))) for plane in planes]
    stacked = np.stack(results, axis=2, dtype=np.float32)
    return stacked.reshape(stacked.shape[:2] + data.shape[2:])


@register
class PILResizeTransformer(Transformer):
    """Stretches to a `size` of (height, width); one number sets the short side."""

    def __init__(self, size: Size, interpolation: Interpolation = "") -> None:
        self.size = height_width("size", size)
        self.keeps_aspect = np.size(size) == 1
        self.filter = constant_for(interpolation, PILLOW)

    def run_transform(self, data: Array) -> Array:
        size = image_size(data)
        rows, columns = scaled(size, self.size[0], min(size)) if self.keeps_aspect else self.size
        return _by_channel(data, lambda plane: plane.resize((columns, rows), self.filter))


@register
class PILCenterCropTransformer(Transformer):
    """Keeps the centred `size` region. As in Pillow, what lies outside the image is zero."""

    def __init__(self, size: Size) -> None:
        self.size = height_width("size", size)

    def run_transform(self, data: Array) -> Array:
        (height, width), (rows, columns) = image_size(data), self.size
        top, left = round((height - rows) / 2), round((width - columns) / 2)  # as Image.crop rounds
        return _by_channel(data, lambda plane: plane.crop((left, top, left + columns, top + rows)))
