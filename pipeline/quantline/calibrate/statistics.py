"""What calibration keeps of a tensor: a summary of fixed size that merges in any order."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from quantline.calibrate.histogram import Histogram
from quantline.signature import Array

_HISTOGRAM_VALUES = 1 << 15  # a sample; the extremes and the channel figures use all values


@dataclass(frozen=True)
class Channels:
    low: Array
    high: Array
    total: Array
    squares: Array
    count: int

    @property
    def mean(self) -> Array:
        return self.total / self.count

    @property
    def variance(self) -> Array:
        return np.asarray(np.maximum(self.squares / self.count - self.mean**2, 0))

    @property
    def peak(self) -> Array:
        return np.asarray(np.maximum(-self.low, self.high), np.float64)

    def __add__(self, other: "Channels") -> "Channels":
        return Channels(
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.total + other.total,
            self.squares + other.squares,
            self.count + other.count,
        )


@dataclass(frozen=True)
class TensorStatistics:
    low: float
    high: float
    samples: int  # that had a finite value
    low_total: Fraction  # of each sample's extreme; exact, so that order cannot matter
    high_total: Fraction
    histogram: Histogram
    channels: dict[int, Channels]  # by axis
    not_finite: bool
    # By method and options. A search plans the same tensor dozens of times.
    ranges: dict[Hashable, tuple[float, float]] = field(
        default_factory=dict, init=False, compare=False, repr=False
    )

    def __add__(self, other: "TensorStatistics") -> "TensorStatistics":
        channels = self.channels | other.channels
        for axis in self.channels.keys() & other.channels.keys():
            channels[axis] = self.channels[axis] + other.channels[axis]
        return TensorStatistics(
            min(self.low, other.low),
            max(self.high, other.high),
            self.samples + other.samples,
            self.low_total + other.low_total,
            self.high_total + other.high_total,
            self.histogram + other.histogram,
            channels,
            self.not_finite or other.not_finite,
        )

    def bins(self) -> tuple[Array, Array, Array]:
        return self.histogram.bins(self.low, self.high)


Statistics = dict[str, TensorStatistics]


def summarize(tensor: Array, channel_axes: Iterable[int] = ()) -> TensorStatistics:
    """Return the statistics of one sample. NaN and infinities are left out, and flagged."""
    values = np.asarray(tensor, np.float32).reshape(-1)
    if not values.size:
        zero = Fraction(0)
        return TensorStatistics(math.inf, -math.inf, 0, zero, zero, Histogram.of(values), {}, False)
    channels = {axis: _by_channel(tensor, axis) for axis in channel_axes}
    known = next(iter(channels.values()), None)
    low = float((known.low if known else values).min())
    high = float((known.high if known else values).max())
    if not (math.isfinite(low) and math.isfinite(high)):
        return replace(summarize(values[np.isfinite(values)]), not_finite=True)
    stride = stride_for(values.size, _HISTOGRAM_VALUES)
    histogram = Histogram.of(values[::stride], stride)
    return TensorStatistics(low, high, 1, Fraction(low), Fraction(high), histogram, channels, False)


def _by_channel(tensor: Array, axis: int) -> Channels:
    size = tensor.shape[axis]
    cube = tensor.reshape(math.prod(tensor.shape[:axis]), size, -1)
    with np.errstate(invalid="ignore", over="ignore"):
        total = np.einsum("ncs->c", cube).astype(np.float64)
        squares = np.einsum("ncs,ncs->c", cube, cube).astype(np.float64)
    low, high = cube.min(axis=(0, 2)), cube.max(axis=(0, 2))
    return Channels(low, high, total, squares, tensor.size // size)


def stride_for(size: int, wanted: int) -> int:
    """Return a stride coprime to the size, which visits all rows, columns and channels alike."""
    stride = -(-size // wanted)
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride
