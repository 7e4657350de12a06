"""To and from NV12: H rows of luma, then H/2 rows of interleaved U and V."""

from typing import Literal

import numpy as np

from quantline_transformers import bt601
from quantline_transformers.base import Array, DataFormat, Transformer, one_of, register
from quantline_transformers.colour import ColourTransformer
from quantline_transformers.levels import cast, check_byte_scale
from quantline_transformers.sizes import Size, height_width


def _by_matrix(rgb: Array) -> Array:
    matrix, offset = bt601.rgb_to_yuv(video_range=False)
    return cast(bt601.pack_nv12(rgb @ matrix.T + offset), np.uint8)


def _by_opencv(rgb: Array) -> Array:
    import cv2

    height, width, _ = rgb.shape
    frame = cv2.cvtColor(np.ascontiguousarray(cast(rgb, np.uint8)), cv2.COLOR_RGB2YUV_I420)
    chroma = frame[height:].reshape(2, -1).T  # I420 holds all of U, then all of V
    return np.concatenate([frame[:height], chroma.reshape(height // 2, width)])


@register
class RGB2NV12Transformer(ColourTransformer):
    """Converts 0–255 RGB to one channel of uint8 NV12: full range, or OpenCV's video range."""

    def __init__(
        self, data_format: DataFormat = "CHW", cvt_mode: Literal["rgb_calc", "opencv"] = "rgb_calc"
    ) -> None:
        super().__init__(data_format)
        by_opencv = one_of("cvt_mode", cvt_mode, "rgb_calc", "opencv") == "opencv"
        self.convert = _by_opencv if by_opencv else _by_matrix

    def run_transform(self, data: Array) -> Array:
        rgb = self.rgb_pixels(data)
        bt601.check_even(*rgb.shape[:2])
        check_byte_scale(data)
        return self.in_source_layout(self.convert(rgb)[:, :, None], np.uint8)


@register
class BGR2NV12Transformer(RGB2NV12Transformer):
    """Converts 0–255 BGR to one channel of uint8 NV12: full range, or OpenCV's video range."""

    source = "BGR"


@register
class NV12ToYUV444Transformer(Transformer):
    """Unpacks the frame of a `target_size` image, repeating chroma 2×2."""

    def __init__(self, target_size: Size, yuv444_output_layout: DataFormat = "HWC") -> None:
        height, width = self.size = height_width("target_size", target_size)
        if height % 2 or width % 2:
            raise ValueError(f"target_size is {height}x{width}; give an even height and width.")
        self.layout = one_of("yuv444_output_layout", yuv444_output_layout, "HWC", "CHW")

    def run_transform(self, data: Array) -> Array:
        height, width = self.size
        rows = height * 3 // 2
        if data.squeeze().shape not in ((rows, width), (rows * width,)):
            raise ValueError(
                f"the shape is {data.shape}, but NV12 of {height}x{width} is {rows}x{width}; "
                "set target_size to the image's [height, width]."
            )
        yuv = bt601.unpack_nv12(data.reshape(rows, width))
        axes = (0, 1, 2) if self.layout == "HWC" else (2, 0, 1)
        return np.ascontiguousarray(yuv.transpose(axes), np.float32)
