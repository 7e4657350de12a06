"""The threshold on |x| that least changes the distribution, by Kullback-Leibler divergence."""

import numpy as np

from quantline.calibrate.methods.base import Range, RangeOptions
from quantline.calibrate.statistics import TensorStatistics
from quantline.signature import Array

_BINS = 2048
_BIN_STEP = 16
_FLOOR = 1e-12  # stands for a probability of 0


def find_range(statistics: TensorStatistics, options: RangeOptions) -> Range:
    peak = max(-statistics.low, statistics.high)
    counts = _magnitudes(statistics, peak)
    if not counts.any():
        return statistics.low, statistics.high
    two_sided = options.symmetric or (statistics.low < 0 < statistics.high)
    levels = (options.steps + 1) // (2 if two_sided else 1)
    kept = range(_BINS, min(levels, _BINS) - 1, -_BIN_STEP)  # ties go to the widest
    best = min(kept, key=lambda size: _divergence(counts, size, levels))
    threshold = float(peak * best / _BINS)
    return max(statistics.low, -threshold), min(statistics.high, threshold)


def _magnitudes(statistics: TensorStatistics, peak: float) -> Array:
    """Count |x| in even bins. Exact zeros are left out: every range keeps them."""
    lower, upper, counts = statistics.bins()
    edges = np.linspace(0, peak, _BINS + 1)
    below = np.zeros(_BINS + 1)
    for near, far, side in ((lower, upper, lower > 0), (-upper, -lower, upper < 0)):
        order = np.flatnonzero(side)[np.argsort(near[side])]
        if order.size:
            total = np.cumsum(counts[order])
            knots = np.column_stack([near[order], far[order]]).ravel()
            totals = np.column_stack([total - counts[order], total]).ravel()
            below += np.interp(edges, knots, totals)
    return np.diff(below)


def _divergence(counts: Array, size: int, levels: int) -> float:
    clipped = counts[:size].copy()
    clipped[-1] += counts[size:].sum()
    used = clipped > 0
    # Quantizing spreads each level's count evenly over the bins that it covers.
    level = np.arange(size) * levels // size
    spread = np.bincount(level, counts[:size]) / np.maximum(np.bincount(level, used), 1)
    p, q = clipped[used] / counts.sum(), spread[level][used] / counts.sum()
    return float(np.sum(p * np.log(p / np.maximum(q, _FLOOR))))
