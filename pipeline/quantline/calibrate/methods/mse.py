"""The range with the least squared error, from rounding and clipping together."""

import math

import numpy as np

from quantline.calibrate.methods.base import Range, RangeOptions
from quantline.calibrate.statistics import TensorStatistics
from quantline.signature import Array

_FRACTIONS = 2 ** (np.arange(16, -81, -1) / 16)  # of each extreme, from 2 to 1/32
_COARSE = 4
_TAIL = -np.log(1 - (np.arange(16) + 0.5) / 16)  # quantiles of the exponential distribution


def find_range(statistics: TensorStatistics, options: RangeOptions) -> Range:
    lowest, highest = min(statistics.low, 0), max(statistics.high, 0)
    if options.symmetric:
        high = max(-lowest, highest) * _FRACTIONS
        best = float(high[np.argmin(squared_error(statistics, -high, high, options.steps))])
        return -best, best

    def best_pair(lows: Array, highs: Array) -> list[int]:
        pairs = np.stack([grid.ravel() for grid in np.meshgrid(lows, highs)])
        low, high = lowest * _FRACTIONS[pairs[0]], highest * _FRACTIONS[pairs[1]]
        return list(pairs[:, np.argmin(squared_error(statistics, low, high, options.steps))])

    # The error is smooth, so a coarse grid finds the place for a fine one.
    indices = [np.arange(_FRACTIONS.size if end else 1) for end in (lowest, highest)]
    coarse = best_pair(*(some[::_COARSE] for some in indices))
    near = (some[abs(some - at) <= _COARSE] for some, at in zip(indices, coarse, strict=True))
    low, high = _FRACTIONS[best_pair(*near)] * [lowest, highest]
    return float(low), float(high)


def squared_error(statistics: TensorStatistics, low: Array, high: Array, steps: int) -> Array:
    """Return the summed error for each candidate range, from running sums of 1, x and x²."""
    values, counts = _with_unseen_tails(statistics)
    moments = np.stack([counts, counts * values, counts * values**2])
    running = np.pad(np.cumsum(moments, axis=1), ((0, 0), (1, 0)))

    def sums(start: Array | float, stop: Array | float) -> Array:
        first, last = (np.atleast_1d(np.searchsorted(values, edge)) for edge in (start, stop))
        return np.asarray(running[:, last] - running[:, first])

    def distance(moment: Array, point: Array) -> Array:
        return np.asarray(moment[2] - 2 * point * moment[1] + point**2 * moment[0])

    # Values within half a step of 0 round to it; the other rounding errors are uniform.
    half = (high - low) / steps / 2
    near_zero = sums(-half, half)
    rounded = sums(low, high)[0] - sums(np.maximum(low, -half), np.minimum(high, half))[0]
    clipped = distance(sums(-np.inf, np.minimum(low, -half)), low)
    clipped += distance(sums(np.maximum(high, half), np.inf), high)
    return np.asarray(near_zero[2] + rounded * half**2 / 3 + clipped)


def _with_unseen_tails(statistics: TensorStatistics) -> tuple[Array, Array]:
    """Return the histogram, with one extrapolated outlier added beyond each extreme.

    If the samples' maxima follow a Gumbel law of scale β, the largest of n lies about β · ln n
    above their mean, and a new record exceeds it by an exponential amount of mean β. This is
    what keeps small tensors, and small sets of samples, from getting too tight a range.
    """
    lower, upper, counts = statistics.bins()
    samples = statistics.samples

    def beyond(extreme: float, mean: float) -> Array:
        return np.asarray(extreme + (extreme - mean) / math.log(samples + 1) * _TAIL)

    below = beyond(statistics.low, float(statistics.low_total / samples))
    above = beyond(statistics.high, float(statistics.high_total / samples))
    share = np.full(_TAIL.size, 1 / _TAIL.size)
    values = np.concatenate([below[::-1], (lower + upper) / 2, above])
    return values, np.concatenate([share, counts, share])
