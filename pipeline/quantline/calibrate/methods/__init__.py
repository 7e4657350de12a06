"""Range methods: each is one function in a file of its own, listed here."""

from quantline.calibrate.methods.average import average_range
from quantline.calibrate.methods.base import Range, RangeMethod, RangeOptions
from quantline.calibrate.methods.kl import kl_range
from quantline.calibrate.methods.minmax import minmax_range
from quantline.calibrate.methods.mse import mse_range
from quantline.calibrate.methods.percentile import percentile_range
from quantline.calibrate.statistics import TensorStatistics

METHODS: dict[str, RangeMethod] = {
    "average": average_range,
    "kl": kl_range,
    "minmax": minmax_range,
    "mse": mse_range,
    "percentile": percentile_range,
}


def choose_range(method: str, statistics: TensorStatistics, options: RangeOptions) -> Range:
    """A range that holds 0, and that is empty only if the tensor was always 0."""
    if not statistics.samples:
        return 0.0, 0.0
    if (method, options) not in statistics.ranges:
        statistics.ranges[method, options] = METHODS[method](statistics, options)
    low, high = statistics.ranges[method, options]
    if low == high == 0:  # a sparse tensor, of which the method clipped everything
        low, high = statistics.low, statistics.high
    return min(low, 0.0), max(high, 0.0)
