"""Centred crops of HWC arrays."""

import numpy as np

from quantline_transformers import sizes
from quantline_transformers.base import Array, DataType, Transformer, register, result_type
from quantline_transformers.levels import cast, check_survives_rounding


def _centre(data: Array, rows: int, columns: int, dtype: type[np.generic] = np.float32) -> Array:
    top, left = (data.shape[0] - rows) // 2, (data.shape[1] - columns) // 2
    region = data[top : top + rows, left : left + columns]
    return region.copy() if region.dtype == dtype else cast(region, dtype)


@register
class CenterCropTransformer(Transformer):
    """Keeps the centred `crop_size` region."""

    def __init__(self, crop_size: sizes.Size, data_type: DataType = "float") -> None:
        self.size = sizes.height_width("crop_size", crop_size)
        self.dtype = result_type(data_type)

    def run_transform(self, data: Array) -> Array:
        (height, width), (rows, columns) = sizes.image_size(data), self.size
        if height < rows or width < columns:
            raise ValueError(
                f"the image is {height}x{width}, smaller than the {rows}x{columns} crop; "
                "put a resize before the crop."
            )
        check_survives_rounding(data, self.dtype)
        return _centre(data, rows, columns, self.dtype)


@register
class PaddedCenterCropTransformer(Transformer):
    """Keeps a centred square of side image_size / (image_size + crop_pad) · min(H, W)."""

    def __init__(self, image_size: int = 224, crop_pad: int = 32) -> None:
        self.image_size = sizes.length("image_size", image_size)
        if not isinstance(crop_pad, int | np.integer) or crop_pad < 0:
            raise ValueError(f"crop_pad is {crop_pad!r}; give an integer, 0 or more.")
        self.padded_size = self.image_size + int(crop_pad)

    def run_transform(self, data: Array) -> Array:
        side = min(sizes.scaled(sizes.image_size(data), self.image_size, self.padded_size))
        return _centre(data, side, side)


@register
class LongSideCropTransformer(Transformer):
    """Keeps a landscape's centred square, or a portrait's W + (H − W) / 2 centred rows."""

    def run_transform(self, data: Array) -> Array:
        height, width = sizes.image_size(data)
        if height <= width:
            return _centre(data, height, height)
        return _centre(data, width + (height - width) // 2, width)
