"""A histogram that needs no range in advance.

A value's bin is the upper 16 bits of its float32 form: 128 bins to each power of two. The bins
never move, so one pass is enough, counts merge exactly in any order, and memory is bounded.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantline.signature import Array

_BINS = 1 << 16
_SIGN = 1 << 15


@dataclass(frozen=True)
class Histogram:
    """The counts of the bins that are in use."""

    keys: Array
    counts: Array

    @classmethod
    def of(cls, values: Array, weight: int = 1) -> "Histogram":
        """Count finite float32 values, each `weight` times."""
        once = cls._sparse(np.bincount(values.view(np.uint32) >> 16))
        return cls(once.keys, once.counts * weight)

    @classmethod
    def _sparse(cls, dense: Array) -> "Histogram":
        keys = np.flatnonzero(dense != 0)
        return cls(keys.astype(np.uint16), dense[keys])

    @classmethod
    def merged(cls, parts: Sequence["Histogram"]) -> "Histogram":
        keys, counts = zip(*((part.keys, part.counts) for part in parts), strict=True)
        dense = np.zeros(_BINS, np.int64)
        np.add.at(dense, np.concatenate(keys), np.concatenate(counts))
        return cls._sparse(dense)

    def bins(self, low: float, high: float) -> tuple[Array, Array, Array]:
        """Return ascending lower edges, upper edges and counts, cut to the exact extremes."""
        magnitude = self.keys.astype(np.uint32) & (_SIGN - 1)
        inner = (magnitude << 16).view(np.float32).astype(np.float64)
        outer = ((magnitude << 16) | 0xFFFF).view(np.float32) * (magnitude > 0)
        negative = self.keys >= _SIGN
        lower, upper = np.where(negative, -outer, inner), np.where(negative, -inner, outer)
        order = np.argsort(lower, kind="stable")
        lower, upper = np.clip(np.stack([lower, upper])[:, order], low, high)
        return lower, upper, self.counts[order].astype(np.float64)
