"""Transformers that change values. Each returns float32."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from quantline_transformers.base import Array, DataFormat, Transformer, channel_axis, register

if TYPE_CHECKING:
    Means = float | Sequence[float] | Array
else:  # configs are validated against this, and hold no arrays
    Means = float | Sequence[float]


@register
class AddTransformer(Transformer):
    """Adds `value`."""

    def __init__(self, value: float) -> None:
        self.value = value

    def run_transform(self, data: Array) -> Array:
        return np.asarray(np.add(data, self.value, dtype=np.float32))


@register
class ScaleTransformer(Transformer):
    """Multiplies by `scale_value`."""

    def __init__(self, scale_value: float) -> None:
        self.scale_value = scale_value

    def run_transform(self, data: Array) -> Array:
        return np.asarray(np.multiply(data, self.scale_value, dtype=np.float32))


@register
class NormalizeTransformer(Transformer):
    """Divides by `std`."""

    def __init__(self, std: float) -> None:
        if std == 0:
            raise ValueError("std is 0; give the number to divide by.")
        self.std = std

    def run_transform(self, data: Array) -> Array:
        return np.asarray(np.divide(data, self.std, dtype=np.float32))


@register
class MeanTransformer(Transformer):
    """Subtracts `means`: one for each channel, or one for all."""

    def __init__(self, means: Means, data_format: DataFormat = "CHW") -> None:
        self.axis = channel_axis(data_format)
        self.means = np.asarray(means, np.float32).reshape((-1, 1, 1) if self.axis == 0 else -1)

    def run_transform(self, data: Array) -> Array:
        if data.ndim != 3 or self.means.size not in (1, data.shape[self.axis]):
            raise ValueError(
                f"{self.means.size} means do not fit an array of shape {data.shape}; "
                "check means and data_format."
            )
        return np.asarray(np.subtract(data, self.means, dtype=np.float32))
