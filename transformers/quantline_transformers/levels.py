"""Telling 0–1 values from 0–255 ones, and going to 8 bits without wrapping."""

import numpy as np

from quantline_transformers.base import Array

_UNIT_LIMIT = 2  # cubic and Lanczos resizing overshoot 1
_SCALE_FIRST = (
    "put Scale with scale_value 255 before this step, or read with opencv. "
    "If the image is all but black, remove it."
)


def is_unit_scale(data: Array) -> bool:
    """Tell whether these are floats in about 0–1, as scikit-image gives them."""
    return bool(data.dtype.kind == "f" and data.max() < _UNIT_LIMIT and data.min() > -_UNIT_LIMIT)


def check_byte_scale(data: Array) -> None:
    if is_unit_scale(data) and data.any():  # black is the same on both scales
        raise ValueError(f"the values span {span(data)}, but 0–255 is needed; {_SCALE_FIRST}")


def check_survives_rounding(data: Array, dtype: type[np.generic]) -> None:
    if np.dtype(dtype).kind != "f" and is_unit_scale(data) and (data != np.rint(data)).any():
        raise ValueError(
            f"the values span {span(data)}, and {dtype.__name__} would lose them; {_SCALE_FIRST}"
        )


def cast(data: Array, dtype: type[np.generic]) -> Array:
    """Round and saturate where a plain cast would truncate and wrap. May return `data` itself."""
    if np.dtype(dtype).kind != "f" and data.dtype != dtype:
        limits = np.iinfo(np.dtype(dtype).name)
        data = np.clip(np.rint(data, dtype=np.float32), limits.min, limits.max)
    return data.astype(dtype, copy=False)


def span(data: Array) -> str:
    return f"{data.min():.4g} to {data.max():.4g}"
