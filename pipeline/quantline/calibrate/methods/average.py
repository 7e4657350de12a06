"""The mean, over the samples, of each sample's smallest and largest value."""

from quantline.calibrate.methods.base import Range, RangeOptions
from quantline.calibrate.statistics import TensorStatistics


def find_range(statistics: TensorStatistics, options: RangeOptions) -> Range:
    samples = statistics.samples
    return float(statistics.low_total / samples), float(statistics.high_total / samples)
