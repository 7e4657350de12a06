"""The transformer base class, and the registry that configs look names up in."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DataFormat = Literal["CHW", "HWC"]
DataType = Literal["float", "float32", "uint8"]


class Transformer(ABC):
    """Maps a list of 3-D arrays to a new list. Subclasses override `run_transform`."""

    def __call__(self, data: Iterable[Array]) -> list[Array]:
        if isinstance(data, np.ndarray) and data.ndim < 4:
            raise ValueError(f"{type(self).__name__} takes a list of images; pass [image].")
        return [self.run_transform(np.asarray(array)) for array in data]

    @abstractmethod
    def run_transform(self, data: Array) -> Array:
        """Return the transformed array, leaving `data` unchanged."""


REGISTRY: dict[str, type[Transformer]] = {}
_Class = TypeVar("_Class", bound=type[Transformer])


def register(transformer: _Class) -> _Class:
    """Make a class available to configs under its name, less the `Transformer` suffix."""
    REGISTRY[transformer.__name__.removesuffix("Transformer")] = transformer
    return transformer


def one_of(parameter: str, value: str, *allowed: str) -> str:
    """Return the member of `allowed` that `value` spells, in any letter case."""
    for choice in allowed:
        if str(value).lower() == choice.lower():
            return choice
    raise ValueError(f"{parameter} is {value!r}; use one of {', '.join(allowed)}.")


def channel_axis(data_format: str) -> int:
    return 0 if one_of("data_format", data_format, "CHW", "HWC") == "CHW" else 2


def check_three_channels(data: Array, axis: int) -> None:
    if data.ndim != 3 or data.shape[axis] != 3:
        raise ValueError(
            f"expected 3 channels on axis {axis}, but the shape is {data.shape}; "
            "set data_format to the array's layout (HWC before HWC2CHW, CHW after it)."
        )


def result_type(data_type: str) -> type[np.generic]:
    name = one_of("data_type", data_type, "float", "float32", "uint8")
    return np.uint8 if name == "uint8" else np.float32
