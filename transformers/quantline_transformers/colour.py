"""BT.601 gray and YUV444. Each keeps the layout and returns float32."""

from typing import ClassVar, Literal

import numpy as np

from quantline_transformers import bt601
from quantline_transformers.base import (
    Array,
    DataFormat,
    Transformer,
    channel_axis,
    check_three_channels,
    one_of,
    register,
)
from quantline_transformers.levels import check_byte_scale


class ColourTransformer(Transformer):
    """A conversion from three channels in `source` order."""

    source: ClassVar[Literal["RGB", "BGR"]] = "RGB"

    def __init__(self, data_format: DataFormat = "CHW") -> None:
        self.axis = channel_axis(data_format)

    def rgb_pixels(self, data: Array) -> Array:
        """Return a view of `data` as RGB in HWC."""
        check_three_channels(data, self.axis)
        pixels = np.moveaxis(data, self.axis, 2)
        return pixels if self.source == "RGB" else pixels[:, :, ::-1]

    def in_source_layout(self, pixels: Array, dtype: type[np.generic] = np.float32) -> Array:
        return np.ascontiguousarray(np.moveaxis(pixels, 2, self.axis), dtype)


@register
class RGB2GRAYTransformer(ColourTransformer):
    """Converts RGB to one channel of luma, on the input's own scale."""

    def run_transform(self, data: Array) -> Array:
        return self.in_source_layout(self.rgb_pixels(data) @ bt601.LUMA[:, None])


@register
class BGR2GRAYTransformer(RGB2GRAYTransformer):
    """Converts BGR to one channel of luma, on the input's own scale."""

    source = "BGR"


@register
class RGB2YUV444Transformer(ColourTransformer):
    """Converts 0–255 RGB to full-range YUV."""

    video_range: ClassVar[bool] = False
    shift: ClassVar[int] = 0

    def run_transform(self, data: Array) -> Array:
        rgb = self.rgb_pixels(data)
        check_byte_scale(data)
        matrix, offset = bt601.rgb_to_yuv(self.video_range)
        return self.in_source_layout(rgb @ matrix.T + (offset + self.shift))


@register
class BGR2YUV444Transformer(RGB2YUV444Transformer):
    """Converts 0–255 BGR to full-range YUV."""

    source = "BGR"


@register
class RGB2YUV444_128Transformer(RGB2YUV444Transformer):
    """Converts 0–255 RGB to full-range YUV, less 128."""

    shift = -128


@register
class BGR2YUV444_128Transformer(RGB2YUV444_128Transformer):
    """Converts 0–255 BGR to full-range YUV, less 128."""

    source = "BGR"


@register
class RGB2YUVBT601VIDEOTransformer(RGB2YUV444Transformer):
    """Converts 0–255 RGB to video-range YUV."""

    video_range = True


@register
class BGR2YUVBT601VIDEOTransformer(RGB2YUVBT601VIDEOTransformer):
    """Converts 0–255 BGR to video-range YUV."""

    source = "BGR"


@register
class YUVTransformer(Transformer):
    """Converts 0–255 colour to full-range YUV: on the last axis if it has 3, else the first."""

    def __init__(self, color_sequence: Literal["RGB", "BGR"]) -> None:
        is_rgb = one_of("color_sequence", color_sequence, "RGB", "BGR") == "RGB"
        self.conversion = RGB2YUV444Transformer if is_rgb else BGR2YUV444Transformer

    def run_transform(self, data: Array) -> Array:
        if data.ndim != 3 or 3 not in (data.shape[0], data.shape[2]):
            raise ValueError(f"the shape {data.shape} has no 3 channels; give a colour image.")
        return self.conversion("HWC" if data.shape[2] == 3 else "CHW").run_transform(data)
