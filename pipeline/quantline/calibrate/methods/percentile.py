"""Cuts the share 1 − percentile off each tail."""

import numpy as np

from quantline.calibrate.methods.base import Range, RangeOptions
from quantline.calibrate.statistics import TensorStatistics


def find_range(statistics: TensorStatistics, options: RangeOptions) -> Range:
    if options.percentile >= 1:
        return statistics.low, statistics.high
    lower, upper, counts = statistics.bins()
    below = np.cumsum(counts)
    shares = np.column_stack([below - counts, below]).ravel() / below[-1]
    edges = np.column_stack([lower, upper]).ravel()
    low, high = np.interp([1 - options.percentile, options.percentile], shares, edges)
    return float(low), float(high)
