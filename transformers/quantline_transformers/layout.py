"""Transformers that only reorder or select, and so keep the element type."""

from collections.abc import Sequence

import numpy as np

from quantline_transformers.base import (
    Array,
    DataFormat,
    Transformer,
    channel_axis,
    check_three_channels,
    register,
)


@register
class TransposeTransformer(Transformer):
    """Permutes the axes."""

    def __init__(self, order: Sequence[int]) -> None:
        if sorted(order) != [0, 1, 2]:
            raise ValueError(f"order is {list(order)}; give 0, 1 and 2 in the order you want.")
        self.order = tuple(order)

    def run_transform(self, data: Array) -> Array:
        return data.transpose(self.order).copy()


@register
class HWC2CHWTransformer(TransposeTransformer):
    """Moves the channels to the front."""

    def __init__(self) -> None:
        super().__init__((2, 0, 1))


@register
class CHW2HWCTransformer(TransposeTransformer):
    """Moves the channels to the back."""

    def __init__(self) -> None:
        super().__init__((1, 2, 0))


@register
class RGB2BGRTransformer(Transformer):
    """Reverses the three channels."""

    def __init__(self, data_format: DataFormat = "CHW") -> None:
        self.axis = channel_axis(data_format)

    def run_transform(self, data: Array) -> Array:
        check_three_channels(data, self.axis)
        return np.flip(data, self.axis).copy()


@register
class BGR2RGBTransformer(RGB2BGRTransformer):
    """Reverses the three channels."""


@register
class ReduceChannelTransformer(Transformer):
    """Keeps the first channel, and its axis."""

    def __init__(self, data_format: DataFormat = "CHW") -> None:
        self.axis = channel_axis(data_format)

    def run_transform(self, data: Array) -> Array:
        if data.ndim != 3 or data.shape[2 - self.axis] <= 4 < data.shape[self.axis]:
            raise ValueError(
                f"the shape {data.shape} has no channels on axis {self.axis}; "
                "set data_format to the array's layout (HWC before HWC2CHW, CHW after it)."
            )
        return data.take([0], self.axis)
