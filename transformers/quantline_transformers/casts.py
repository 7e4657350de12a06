"""Casts to 8 bits. They round and saturate, and refuse data that the type cannot hold."""

import numpy as np

from quantline_transformers.base import Array, Transformer, register
from quantline_transformers.levels import cast, check_survives_rounding, span

_OVERSHOOT = 64  # what cubic resizing may add at a hard edge


def _checked_cast(data: Array, dtype: type[np.uint8 | np.int8], remedy: str) -> Array:
    limits = np.iinfo(dtype.__name__)
    low, high = float(data.min()), float(data.max())
    if not (low >= limits.min - _OVERSHOOT and high <= limits.max + _OVERSHOOT):
        raise ValueError(
            f"the values span {span(data)}, but {dtype.__name__} holds {limits.min} to "
            f"{limits.max}; {remedy}."
        )
    check_survives_rounding(data, dtype)
    return data.copy() if data.dtype == dtype else cast(data, dtype)


@register
class F32ToU8Transformer(Transformer):
    """Rounds to uint8."""

    def run_transform(self, data: Array) -> Array:
        return _checked_cast(data, np.uint8, "bring them to 0–255 first, or use F32ToS8")


@register
class F32ToS8Transformer(Transformer):
    """Rounds to int8."""

    def run_transform(self, data: Array) -> Array:
        return _checked_cast(data, np.int8, "put Add with value -128 first, or use F32ToU8")
