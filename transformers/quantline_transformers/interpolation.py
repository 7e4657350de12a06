"""Interpolation methods by name or by library constant, and resizing with OpenCV."""

from enum import Enum

import numpy as np

from quantline_transformers.base import Array

Interpolation = str | int | None

# The libraries' constants, written out so that checking a config imports neither.
OPENCV = {
    "nearest": 0,
    "linear": 1,
    "cubic": 2,
    "area": 3,
    "lanczos": 4,
    "linear_exact": 5,
    "nearest_exact": 6,
}
PILLOW = {
    "nearest": 0,
    "lanczos": 1,
    "linear": 2,
    "cubic": 3,
    "box": 4,
    "hamming": 5,
    "mks2013": 6,
    "mks2021": 7,
}
_SYNONYMS = {"": "linear", "bilinear": "linear", "bicubic": "cubic", "lanczos4": "lanczos"}


def constant_for(interpolation: Interpolation, library: dict[str, int]) -> int:
    """Return the library's constant for `cubic`, `cv2.INTER_CUBIC`, `Image.BICUBIC`, 2, etc."""
    given = interpolation.name if isinstance(interpolation, Enum) else interpolation
    text = "" if given is None else str(given).strip().lower()
    if text.isdecimal() and int(text) in library.values():
        return int(text)
    name = text.rpartition(".")[2].removeprefix("inter_")
    name = _SYNONYMS.get(name, name)
    if name not in library:
        choices = ", ".join(f"{choice} ({number})" for choice, number in library.items())
        raise ValueError(f"interpolation is {interpolation!r}; use one of {choices}.")
    return library[name]


def opencv_source(data: Array) -> Array:
    """Convert to float32, but keep uint8, to match a script that calls OpenCV itself."""
    return np.ascontiguousarray(data, np.uint8 if data.dtype == np.uint8 else np.float32)


def opencv_resize(data: Array, size: tuple[int, int], flag: int = OPENCV["linear"]) -> Array:
    import cv2

    resized = cv2.resize(opencv_source(data), size[::-1], interpolation=flag)
    return resized.reshape(size + data.shape[2:])  # OpenCV drops a lone channel axis
