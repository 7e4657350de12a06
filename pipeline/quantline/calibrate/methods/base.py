"""What a range method is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass

from quantline.calibrate.statistics import TensorStatistics

Range = tuple[float, float]
DEFAULT_PERCENTILE = 0.99999


@dataclass(frozen=True)
class RangeOptions:
    steps: int = 255  # between the lowest and the highest integer
    symmetric: bool = False
    percentile: float = DEFAULT_PERCENTILE


RangeMethod = Callable[[TensorStatistics, RangeOptions], Range]
