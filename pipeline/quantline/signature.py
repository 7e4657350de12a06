"""What a model's inputs take: the facts that the graph and the samples must agree on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Feed = dict[str, Array]
Shape = tuple[int | None, ...]  # None is a dynamic axis
InputType = Literal["rgb", "bgr", "gray", "featuremap"]
Layout = Literal["NCHW", "NHWC"]


def shape_text(shape: Sequence[int | None]) -> str:
    return "x".join("?" if size is None else str(size) for size in shape) or "a scalar"


def fits(actual: Sequence[int], expected: Shape) -> bool:
    return len(actual) == len(expected) and all(
        size in (None, given) for given, size in zip(actual, expected, strict=True)
    )


@dataclass(frozen=True)
class InputSpec:
    """One input, as the model was trained and as the written model takes it.

    Samples come in the training form: `shape`, `train_type` and `train_layout`, not normalized.
    """

    name: str
    dtype: np.dtype[Any]
    shape: Shape | None  # None if even the rank is unknown
    train_type: InputType = "featuremap"
    runtime_type: InputType = "featuremap"
    train_layout: Layout = "NCHW"
    runtime_layout: Layout = "NCHW"
    mean: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()

    @property
    def is_image(self) -> bool:
        return self.train_type != "featuremap"

    @property
    def channel_axis(self) -> int:
        return 1 if self.train_layout == "NCHW" else -1

    @property
    def swaps_colours(self) -> bool:
        return self.train_type != self.runtime_type

    @property
    def runtime_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8) if self.is_image else self.dtype

    @property
    def runtime_order(self) -> tuple[int, ...] | None:
        """The permutation from the training layout to the runtime's, if they differ."""
        if self.train_layout == self.runtime_layout:
            return None
        return (0, 2, 3, 1) if self.train_layout == "NCHW" else (0, 3, 1, 2)

    def per_channel(self, values: Sequence[float]) -> Array:
        """The values, shaped to broadcast over a sample's channels."""
        array = np.asarray(values, self.dtype)
        if array.size == 1 or self.shape is None:
            return array.reshape(())
        return array.reshape(-1, *[1] * (len(self.shape) - 2 if self.channel_axis == 1 else 0))

    def stored(self, sample: Array) -> Array:
        """The sample in the element type that the written model takes."""
        if self.is_image and sample.dtype != np.uint8:
            sample = np.clip(np.rint(sample), 0, 255)
        return np.asarray(sample, self.runtime_dtype)

    def for_runtime(self, sample: Array) -> Array:
        """What the written model is fed."""
        sample = self.stored(sample)
        if self.swaps_colours:
            sample = np.flip(sample, self.channel_axis)
        return np.asarray(sample.transpose(self.runtime_order or range(sample.ndim)), order="C")

    def for_original(self, sample: Array) -> Array:
        """What the user's own model is fed: (x − mean) · scale."""
        sample = self.stored(sample).astype(self.dtype)
        if self.mean:
            sample = sample - self.per_channel(self.mean)
        if self.scale:
            sample = sample * self.per_channel(self.scale)
        return np.asarray(sample)
