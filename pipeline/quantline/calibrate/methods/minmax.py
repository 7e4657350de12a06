"""The smallest and largest value seen."""

from quantline.calibrate.methods.base import Range, RangeOptions
from quantline.calibrate.statistics import TensorStatistics


def find_range(statistics: TensorStatistics, options: RangeOptions) -> Range:
    return statistics.low, statistics.high
