"""95% confidence intervals, for new data like the samples."""

import math

import numpy as np

from quantline.signature import Array

Interval = tuple[float, float]
_Z = 1.959964


def wilson(share: float, count: float) -> Interval:
    """Return Wilson's interval, which keeps a width when every sample is right."""
    centre = share + _Z**2 / (2 * count)
    spread = _Z * math.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2)
    scale = 1 + _Z**2 / count
    # The share itself bounds both ends, which rounding could leave just short of 0 or 1.
    low, high = min(share, (centre - spread) / scale), max(share, (centre + spread) / scale)
    return max(0.0, low), min(1.0, high)


def paired_shares(lost: int, gained: int, count: int) -> Interval:
    """Bound (lost − gained) / count. One more of each keeps a width when no answer changed."""
    loss, gain = (lost + 1) / (count + 2), (gained + 1) / (count + 2)
    spread = _Z * math.sqrt((loss + gain - (loss - gain) ** 2) / (count + 2))
    return max(-1.0, loss - gain - spread), min(1.0, loss - gain + spread)


def pooled_share(hits: Array, totals: Array) -> Interval:
    """Return the interval of Σ hits / Σ totals.

    One sample's boxes or pixels fail together, so they count for less: as the number of independent
    trials that would have the ratio's variance.
    """
    total, samples = float(totals.sum()), int(np.count_nonzero(totals))
    share = float(hits.sum()) / total
    variance = float(np.sum((hits - share * totals) ** 2)) / total**2
    if samples < 2 or variance < 1e-24:
        return wilson(share, samples)
    return wilson(share, min(total, share * (1 - share) / variance))


def mean_interval(values: Array) -> Interval:
    """Return Student's t interval of the mean."""
    from scipy.special import stdtrit  # slow to import

    mean, freedom = float(values.mean()), len(values) - 1
    if not freedom:
        return mean, mean
    quantile = float(stdtrit(freedom, 0.975))
    spread = quantile * float(values.std(ddof=1)) / math.sqrt(len(values))
    return mean - spread, mean + spread
