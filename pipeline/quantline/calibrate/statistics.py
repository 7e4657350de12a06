"""What calibration keeps of a tensor: a summary of fixed size that merges in any order."""

import math
from collections.abc import Hashable, Iterable, Sequence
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

    def divided(self, factors: Array) -> "Channels":
        low, high = (np.asarray(end / factors, np.float32) for end in (self.low, self.high))
        return Channels(low, high, self.total / factors, self.squares / factors**2, self.count)

    def centered(self) -> "Channels":
        low, high = (np.asarray(end - self.mean, np.float32) for end in (self.low, self.high))
        return Channels(low, high, 0 * self.total, self.variance * self.count, self.count)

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

    def bins(self) -> tuple[Array, Array, Array]:
        return self.histogram.bins(self.low, self.high)


Statistics = dict[str, TensorStatistics]


def merge(parts: Sequence[TensorStatistics]) -> TensorStatistics:
    channels: dict[int, Channels] = {}
    for part in parts:
        for axis, own in part.channels.items():
            channels[axis] = channels[axis] + own if axis in channels else own
    return TensorStatistics(
        min(part.low for part in parts),
        max(part.high for part in parts),
        sum(part.samples for part in parts),
        sum((part.low_total for part in parts), Fraction(0)),
        sum((part.high_total for part in parts), Fraction(0)),
        Histogram.merged([part.histogram for part in parts]),
        channels,
        any(part.not_finite for part in parts),
    )


def extrapolated(few: TensorStatistics, samples: int, channels: Channels) -> TensorStatistics:
    """Let the statistics of a few samples stand for all, whose extremes the channels give."""
    if not 0 < few.samples < samples:
        return few
    ends = np.concatenate([channels.low, channels.high]).astype(np.float32)
    unseen = ends[(ends < few.low) | (ends > few.high)]
    counts = -(-few.histogram.counts * samples // few.samples)
    return replace(
        few,
        low=float(unseen.min(initial=few.low)),
        high=float(unseen.max(initial=few.high)),
        samples=samples,
        low_total=few.low_total * samples / few.samples,
        high_total=few.high_total * samples / few.samples,
        histogram=Histogram.merged([Histogram(few.histogram.keys, counts), Histogram.of(unseen)]),
    )


def summarize(tensor: Array, channel_axes: Iterable[int] = ()) -> TensorStatistics:
    """Return the statistics of one sample. NaN and infinities are left out, and flagged."""
    values = np.asarray(tensor, np.float32).reshape(-1)
    if not values.size:
        zero = Fraction(0)
        return TensorStatistics(math.inf, -math.inf, 0, zero, zero, Histogram.of(values), {}, False)
    channels = {
        axis: _by_channel(tensor, axis) for axis in channel_axes if max(axis, 0) < tensor.ndim
    }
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
