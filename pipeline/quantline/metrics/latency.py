"""`Timing`: one model's latency beside another's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Timing(NamedTuple):
    own_ms: float  # the medians
    other_ms: float
    spread: tuple[float, float]  # of the speed-up, over the middle half of the rounds

    @classmethod
    def of(cls, own: Sequence[float], other: Sequence[float]) -> "Timing":
        own_ms, other_ms = float(np.median(own)), float(np.median(other))
        speedup = other_ms / own_ms
        low, high = np.quantile(np.divide(other, own), [0.25, 0.75]).tolist()
        return cls(own_ms, other_ms, (min(low, speedup), max(high, speedup)))

    @property
    def speedup(self) -> float:
        return self.other_ms / self.own_ms
