"""Image sizes, always as (height, width)."""

from collections.abc import Sequence

import numpy as np

from quantline_transformers.base import Array

Size = int | Sequence[int]


def height_width(parameter: str, size: Size) -> tuple[int, int]:
    sides = np.atleast_1d(size)
    if sides.shape not in ((1,), (2,)) or sides.dtype.kind not in "iu" or sides.min() < 1:
        raise ValueError(f"{parameter} is {size!r}; give a positive integer or [height, width].")
    return int(sides[0]), int(sides[-1])


def length(parameter: str, value: int) -> int:
    if not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{parameter} is {value!r}; give one positive integer.")
    return int(value)


def image_size(data: Array) -> tuple[int, int]:
    if data.ndim not in (2, 3) or not data.size:
        raise ValueError(f"the shape {data.shape} is not an image's; pass a list of HWC arrays.")
    if data.ndim == 3 and data.shape[0] <= 4 < data.shape[2]:
        raise ValueError(f"the shape {data.shape} looks like CHW; resize and crop before HWC2CHW.")
    return data.shape[0], data.shape[1]


def scaled(size: tuple[int, int], new_side: int, old_side: int) -> tuple[int, int]:
    """Return size · new_side / old_side, rounded down in integers, so that one side is exact."""
    height, width = (max(side * new_side // old_side, 1) for side in size)
    return height, width


def fitted(size: tuple[int, int], frame: tuple[int, int]) -> tuple[int, int]:
    """Return the largest size of the same aspect ratio inside `frame`, to the nearest pixel."""
    factor = min(frame[0] / size[0], frame[1] / size[1])
    height, width = (max(round(side * factor), 1) for side in size)
    return height, width
