"""Resizing HWC arrays with OpenCV or scikit-image."""

from typing import Literal

import numpy as np

from quantline_transformers.base import Array, DataType, Transformer, one_of, register, result_type
from quantline_transformers.interpolation import OPENCV, Interpolation, constant_for, opencv_resize
from quantline_transformers.levels import cast, check_survives_rounding
from quantline_transformers.sizes import Size, height_width, image_size, length, scaled


@register
class ShortSideResizeTransformer(Transformer):
    """Scales the short side to `short_size` with OpenCV, keeping the aspect ratio."""

    def __init__(
        self, short_size: int, data_type: DataType = "float", interpolation: Interpolation = ""
    ) -> None:
        self.short_size = length("short_size", short_size)
        self.dtype = result_type(data_type)
        self.flag = constant_for(interpolation, OPENCV)

    def run_transform(self, data: Array) -> Array:
        size = image_size(data)
        check_survives_rounding(data, self.dtype)
        resized = opencv_resize(data, scaled(size, self.short_size, min(size)), self.flag)
        return cast(resized, self.dtype)


@register
class ShortLongResizeTransformer(Transformer):
    """Scales the short side to `short_size`, unless the long side would pass `long_size`."""

    def __init__(self, short_size: int, long_size: int) -> None:
        self.short_size = length("short_size", short_size)
        self.long_size = length("long_size", long_size)
        if long_size < short_size:
            raise ValueError(f"long_size {long_size} is below short_size {short_size}; swap them.")

    def run_transform(self, data: Array) -> Array:
        size = image_size(data)
        by_short = scaled(size, self.short_size, min(size))
        by_long = scaled(size, self.long_size, max(size))
        chosen = by_short if max(by_short) <= self.long_size else by_long
        return cast(opencv_resize(data, chosen), np.float32)


@register
class ResizeTransformer(Transformer):
    """Stretches to `target_size`: by scikit-image with spline order `method`, or by OpenCV."""

    def __init__(
        self,
        target_size: Size,
        mode: Literal["skimage", "opencv"] = "skimage",
        method: int = 1,
        data_type: DataType = "float",
        interpolation: Interpolation = "",
    ) -> None:
        self.size = height_width("target_size", target_size)
        self.mode = one_of("mode", mode, "skimage", "opencv")
        if method not in range(6):
            raise ValueError(f"method is {method!r}; give a spline order from 0 to 5.")
        if self.mode == "skimage" and interpolation not in ("", None):
            raise ValueError("interpolation needs mode opencv; with skimage, set method.")
        if self.mode == "opencv" and method != 1:
            raise ValueError("method needs mode skimage; with opencv, set interpolation.")
        self.method = method
        self.dtype = result_type(data_type)
        self.flag = constant_for(interpolation, OPENCV)

    def run_transform(self, data: Array) -> Array:
        image_size(data)
        check_survives_rounding(data, self.dtype)
        if self.mode == "opencv":
            return cast(opencv_resize(data, self.size, self.flag), self.dtype)
        from skimage.transform import resize

        # At order 0, scikit-image smooths floats only, so integers must reach it as they are.
        keeps_integers = self.method == 0 and data.dtype.kind in "iu"
        source = data if keeps_integers else data.astype(np.float32, copy=False)
        return cast(resize(source, self.size, order=self.method, preserve_range=True), self.dtype)
