"""Resizing and cropping. Arrays are HWC and sizes are (height, width)."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from quantline_transformers.base import (
    Array,
    DataType,
    Transformer,
    cast,
    one_of,
    register,
    result_type,
)

Size = int | Sequence[int]
_INTERPOLATIONS = ("nearest", "linear", "cubic", "area", "lanczos4")


def _height_width(parameter: str, size: Size) -> tuple[int, int]:
    sides = np.atleast_1d(size)
    if sides.shape not in ((1,), (2,)) or sides.dtype.kind not in "iu" or sides.min() < 1:
        raise ValueError(f"{parameter} is {size!r}; give a positive integer or [height, width].")
    return int(sides[0]), int(sides[-1])


def _image_size(data: Array) -> tuple[int, int]:
    if data.ndim == 3 and data.shape[0] <= 4 < data.shape[2]:
        raise ValueError(f"the shape {data.shape} looks like CHW; resize and crop before HWC2CHW.")
    return data.shape[0], data.shape[1]


def _interpolation(name: str) -> str:
    spelled = name.lower().removeprefix("inter_").removeprefix("bi") or "linear"
    return one_of("interpolation", spelled, *_INTERPOLATIONS)


def _opencv_resize(data: Array, size: tuple[int, int], interpolation: str) -> Array:
    import cv2

    source = data if data.dtype == np.uint8 else data.astype(np.float32, copy=False)
    flag = getattr(cv2, f"INTER_{interpolation.upper()}")
    resized = cv2.resize(np.ascontiguousarray(source), size[::-1], interpolation=flag)
    return resized.reshape(size + data.shape[2:])  # OpenCV drops a lone channel axis


@register
class ShortSideResizeTransformer(Transformer):
    """Scales the short side to `short_size` with OpenCV, keeping the aspect ratio."""

    def __init__(
        self, short_size: int, data_type: DataType = "float", interpolation: str = ""
    ) -> None:
        self.short_size, _ = _height_width("short_size", short_size)
        self.dtype = result_type(data_type)
        self.interpolation = _interpolation(interpolation)

    def run_transform(self, data: Array) -> Array:
        height, width = _image_size(data)
        short = min(height, width)
        size = (height * self.short_size // short, width * self.short_size // short)
        return cast(_opencv_resize(data, size, self.interpolation), self.dtype)


@register
class ResizeTransformer(Transformer):
    """Stretches to `target_size`: by scikit-image with spline order `method`, or by OpenCV."""

    def __init__(
        self,
        target_size: Size,
        mode: Literal["skimage", "opencv"] = "skimage",
        method: int = 1,
        data_type: DataType = "float",
        interpolation: str = "",
    ) -> None:
        self.size = _height_width("target_size", target_size)
        self.mode = one_of("mode", mode, "skimage", "opencv")
        if method not in range(6):
            raise ValueError(f"method is {method!r}; give a spline order from 0 to 5.")
        if self.mode == "skimage" and interpolation:
            raise ValueError("interpolation needs mode opencv; with skimage, set method.")
        if self.mode == "opencv" and method != 1:
            raise ValueError("method needs mode skimage; with opencv, set interpolation.")
        self.method = method
        self.dtype = result_type(data_type)
        self.interpolation = _interpolation(interpolation)

    def run_transform(self, data: Array) -> Array:
        _image_size(data)
        if self.mode == "opencv":
            return cast(_opencv_resize(data, self.size, self.interpolation), self.dtype)
        from skimage.transform import resize

        source = data.astype(np.float32, copy=False)
        return cast(resize(source, self.size, order=self.method, preserve_range=True), self.dtype)


@register
class CenterCropTransformer(Transformer):
    """Keeps the centred `crop_size` region."""

    def __init__(self, crop_size: Size, data_type: DataType = "float") -> None:
        self.size = _height_width("crop_size", crop_size)
        self.dtype = result_type(data_type)

    def run_transform(self, data: Array) -> Array:
        (height, width), (rows, columns) = _image_size(data), self.size
        if height < rows or width < columns:
            raise ValueError(
                f"the image is {height}x{width}, smaller than the {rows}x{columns} crop; "
                "put a resize before the crop."
            )
        top, left = (height - rows) // 2, (width - columns) // 2
        return cast(data[top : top + rows, left : left + columns], self.dtype)
