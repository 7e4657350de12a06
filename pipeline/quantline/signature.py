"""What a model's inputs take: the facts that the graph and the samples must agree on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from quantline_transformers import bt601

Array = NDArray[Any]
Feed = dict[str, Array]
Outputs = dict[str, Array]
Shape = tuple[int | None, ...]  # None is a dynamic axis
Shapes = Mapping[str, Sequence[int | None]]  # by input name
TrainType = Literal["rgb", "bgr", "gray", "yuv444", "featuremap"]
RuntimeType = Literal["rgb", "bgr", "gray", "yuv444", "nv12", "featuremap"]
Layout = Literal["NCHW", "NHWC"]


@dataclass(frozen=True)
class Detached:
    """A model to run: its graph, and the weights that the graph declares as external."""

    graph: bytes
    weights: dict[str, Array]
    is_large: bool  # so much that a runtime should not copy its weights, even to pack them


def shape_text(shape: Sequence[int | None]) -> str:
    return "x".join("?" if size is None else str(size) for size in shape) or "a scalar"


def sizes_of(feed: Feed) -> Shapes:
    return {name: array.shape for name, array in feed.items()}


def fits(actual: Sequence[int | None], expected: Shape) -> bool:
    return len(actual) == len(expected) and all(
        size in (None, given) for given, size in zip(actual, expected, strict=True)
    )


def layout_of(shape: Shape | None) -> Layout:
    """Guess the layout: NHWC if the last of four axes could be colours and the second could not."""
    channels_last = shape and len(shape) == 4 and shape[3] in (1, 3) and shape[1] not in (1, 3)
    return "NHWC" if channels_last else "NCHW"


@dataclass(frozen=True)
class InputSpec:
    """One input, as the model was trained and as the written model takes it.

    Samples come in the training form: `shape`, `train_type` and `train_layout`.
    """

    name: str
    dtype: np.dtype[Any]
    shape: Shape | None  # None if even the rank is unknown
    train_type: TrainType = "featuremap"
    runtime_type: RuntimeType = "featuremap"
    train_layout: Layout = "NCHW"
    runtime_layout: Layout = "NCHW"
    video_range: bool = False  # of YUV at run time
    mean: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()
    samples_are_normalized: bool = False
    table_rows: int | None = None  # of the smallest table that its values index
    positions: int | None = field(default=None, repr=False)  # the most tokens that it may hold
    batch_axis: int | None = field(default=0, repr=False)  # in a step of a model with state

    @property
    def is_image(self) -> bool:
        return self.train_type != "featuremap"

    @property
    def channel_axis(self) -> int:
        return 1 if self.train_layout == "NCHW" else -1

    @property
    def swaps_colours(self) -> bool:
        return {self.train_type, self.runtime_type} == {"rgb", "bgr"}

    @property
    def runtime_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8) if self.is_image else self.dtype

    @property
    def runtime_order(self) -> tuple[int, ...] | None:
        """The permutation from the training layout to the runtime's, if they differ."""
        if self.train_layout == self.runtime_layout:
            return None
        return (0, 2, 3, 1) if self.train_layout == "NCHW" else (0, 3, 1, 2)

    @property
    def to_yuv(self) -> tuple[Array, Array] | None:
        """Matrix and offset from the training colours, if the written model takes YUV."""
        if self.runtime_type not in ("yuv444", "nv12"):
            return None
        matrix, offset = bt601.rgb_to_yuv(self.video_range)
        if self.train_type == "yuv444":
            full, full_offset = bt601.rgb_to_yuv(video_range=False)
            gains = matrix[:, 0] / full[:, 0]
            return np.diag(gains), offset - gains * full_offset
        return matrix[:, ::-1] if self.train_type == "bgr" else matrix, offset

    def per_channel(self, values: Sequence[float]) -> Array:
        """Shape the values to broadcast over a sample's channels."""
        array = np.asarray(values, self.dtype)
        if array.size == 1 or self.shape is None:
            return array.reshape(())
        return array.reshape(-1, *[1] * (len(self.shape) - 2 if self.channel_axis == 1 else 0))

    def unnormalized(self, sample: Array) -> Array:
        if not self.samples_are_normalized:
            return sample
        scale, mean = self.per_channel(self.scale or [1]), self.per_channel(self.mean or [0])
        return np.asarray(sample / scale + mean)

    def stored(self, sample: Array) -> Array:
        """Return the sample, not normalized, in the element type that the written model takes."""
        sample = self.unnormalized(sample)
        return _as_bytes(sample) if self.is_image else np.asarray(sample, self.dtype)

    def for_runtime(self, sample: Array) -> Array:
        """Convert a sample to the colours and layout that the written model takes."""
        sample = self.stored(sample)
        if self.swaps_colours:
            sample = np.flip(sample, self.channel_axis)
        elif self.to_yuv:
            matrix, offset = self.to_yuv
            yuv = np.moveaxis(sample, self.channel_axis, -1) @ matrix.T + offset
            if self.runtime_type == "nv12":
                return _as_bytes(bt601.pack_nv12(yuv))
            sample = np.moveaxis(_as_bytes(yuv), -1, self.channel_axis)
        return np.asarray(sample.transpose(self.runtime_order or range(sample.ndim)), order="C")

    def decoded(self, fed: Array) -> Array:
        """Convert what the written model is fed back to the training form, not normalized."""
        if self.runtime_type == "nv12":
            fed = np.moveaxis(bt601.unpack_nv12(fed), -1, self.channel_axis)
        elif self.runtime_order:
            fed = fed.transpose(np.argsort(self.runtime_order))
        if self.to_yuv:
            matrix, offset = self.to_yuv
            pixels = (np.moveaxis(fed, self.channel_axis, -1) - offset) @ np.linalg.inv(matrix).T
            fed = np.moveaxis(np.clip(pixels, 0, 255), -1, self.channel_axis)
        return np.flip(fed, self.channel_axis) if self.swaps_colours else fed

    def for_original(self, sample: Array) -> Array:
        """Return the original model's input: (x − mean) · scale, of what the runtime form kept."""
        return self.normalized(self.decoded(self.for_runtime(sample)))

    def normalized(self, sample: Array) -> Array:
        sample = sample.astype(self.dtype)
        if self.mean:
            sample = sample - self.per_channel(self.mean)
        if self.scale:
            sample = sample * self.per_channel(self.scale)
        return np.asarray(sample, order="C")


def _as_bytes(pixels: Array) -> Array:
    rounded = pixels if pixels.dtype == np.uint8 else np.clip(np.rint(pixels), 0, 255)
    return np.asarray(rounded, np.uint8, order="C")
