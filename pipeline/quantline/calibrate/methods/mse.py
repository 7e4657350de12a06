"""The range with the least squared error, from rounding and clipping together."""

import numpy as np

from quantline.calibrate.methods.base import Range, RangeOptions
from quantline.calibrate.statistics import TensorStatistics
from quantline.signature import Array

_FRACTIONS = np.geomspace(1, 1 / 32, 96)  # of each extreme; ties go to the widest


def mse_range(statistics: TensorStatistics, options: RangeOptions) -> Range:
    lowest, highest = min(statistics.low, 0), max(statistics.high, 0)
    if options.symmetric:
        high = max(-lowest, highest) * _FRACTIONS
        low = -high
    else:
        low, high = (
            grid.ravel()
            for grid in np.meshgrid(
                *(end * _FRACTIONS if end else [0.0] for end in (lowest, highest))
            )
        )
    best = int(np.argmin(squared_error(statistics, low, high, options.steps)))
    return float(low[best]), float(high[best])


def squared_error(statistics: TensorStatistics, low: Array, high: Array, steps: int) -> Array:
    """The summed error for each candidate range, from running sums of 1, x and x²."""
    lower, upper, counts = statistics.bins()
    values = (lower + upper) / 2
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
    rounded = sums(low - half, high + half)[0] - near_zero[0]
    clipped = distance(sums(-np.inf, low - half), low) + distance(sums(high + half, np.inf), high)
    return np.asarray(near_zero[2] + rounded * half**2 / 3 + clipped)
