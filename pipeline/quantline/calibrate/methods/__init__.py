"""Range methods. Each is a module with a `find_range`, named in the config's `RangeMethodName`."""

from importlib import import_module
from typing import get_args

from quantline.calibrate.methods.base import Range, RangeMethod, RangeOptions
from quantline.calibrate.statistics import TensorStatistics
from quantline.config.schema import RangeMethodName

METHODS: dict[str, RangeMethod] = {
    name: import_module(f"{__name__}.{name}").find_range for name in get_args(RangeMethodName)
}


def choose_range(method: str, statistics: TensorStatistics, options: RangeOptions) -> Range:
    """Return a range that holds 0, and that is empty only if the tensor was always 0."""
    if not statistics.samples:
        return 0.0, 0.0
    if (method, options) not in statistics.ranges:
        statistics.ranges[method, options] = METHODS[method](statistics, options)
    low, high = statistics.ranges[method, options]
    if low == high == 0:  # a sparse tensor, of which the method clipped everything
        low, high = statistics.low, statistics.high
    return min(low, 0.0), max(high, 0.0)
