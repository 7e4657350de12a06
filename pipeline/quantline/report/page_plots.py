"""The geometry of the page's plots.

Positions are percentages of the plot's area, so that it stretches and its text does not.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from quantline.metrics.signal import DEGRADED_DB, GOOD_DB
from quantline.metrics.step_errors import StepErrors
from quantline.quantize.plan import Step
from quantline.report.page_text import number
from quantline.report.tradeoff import Tradeoff
from quantline.verify.results import NodeReport, TensorReport

# Nodes that add no error sit at 150 dB, and would squeeze the others into a corner.
CEILING_DB = 80.0
_SAME_SPOT = (2.5, 5.0)  # the width and height of a point's label, in percent


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    step: float
    upward: bool = False

    @classmethod
    def over(
        cls, values: Iterable[float], *, upward: bool = False, least_step: float = 0, steps: int = 5
    ) -> "Axis":
        """Make an axis from one round number to another, around the finite values."""
        finite = [value for value in values if math.isfinite(value)] or [0.0]
        low, high = min(finite), max(finite)
        rough = max((high - low or abs(high) or 1) / steps, least_step)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
        first, last = math.floor(low / step), math.ceil(high / step)
        return cls(first * step, max(last, first + 1) * step, step, upward)

    @classmethod
    def close_around(cls, values: Iterable[float], *, upward: bool = False) -> "Axis":
        """Make an axis with round ticks, and no empty stretch before or after the values."""
        finite = [value for value in values if math.isfinite(value)] or [0.0]
        wide, margin = cls.over(finite, upward=upward, steps=6), (max(finite) - min(finite)) / 25
        close = cls(min(finite) - margin, max(finite) + margin, wide.step, upward)
        return close if margin else wide

    def at(self, value: float) -> float:
        share = min(1.0, max(0.0, (value - self.low) / (self.high - self.low)))
        return round(100 * (1 - share if self.upward else share), 2)

    def marks(self) -> list[float]:
        first, last = math.ceil(self.low / self.step - 1e-6), self.high / self.step + 1e-6
        return [index * self.step for index in range(first, math.floor(last) + 1)]

    def ticks(self) -> list[tuple[float, str]]:
        return [(self.at(mark), number(mark, ".5g")) for mark in self.marks()]


@dataclass(frozen=True)
class DecadeAxis(Axis):
    """An axis whose values are logarithms of counts."""

    def ticks(self) -> list[tuple[float, str]]:
        def label(exponent: int) -> str:
            thousands, rest = divmod(exponent, 3)
            return f"{10**rest}{' kMGTP'[thousands]}".strip()

        return [(self.at(mark), label(round(mark))) for mark in self.marks()]


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    number: int
    step: Step
    is_labelled: bool


@dataclass(frozen=True)
class Mark:
    """A point with the ends of its interval."""

    x: float
    y: float
    low: float
    high: float


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    line: str = ""  # SVG paths
    dots: str = ""
    area: str = ""
    points: Sequence[Point] = ()
    marks: Sequence[Mark] = ()
    is_capped: bool = False


def error_along(nodes: Sequence[NodeReport]) -> Plot | None:
    """Plot each node's SQNR in graph order: accumulated as a line, and its own as dots."""

    def series(values: Iterable[float | None]) -> list[tuple[int, float]]:
        return [(place, db) for place, db in enumerate(values, 1) if db is not None]

    inherited = series(node.sqnr_db for node in nodes)
    own = series(node.own_sqnr_db for node in nodes)
    measured = [db for _, db in inherited + own]
    if not measured:
        return None
    step = Axis.over([0, len(nodes)], least_step=1, steps=8).step
    x, y = Axis(0.5, len(nodes) + 0.5, step), _decibel_axis(measured)
    corners = [f"{x.at(place)} {y.at(db)}" for place, db in inherited]
    return Plot(
        x,
        y,
        line=f"M{'L'.join(corners)}h0" if corners else "",
        dots="".join(f"M{x.at(place)} {y.at(db)}h0" for place, db in own),
        is_capped=max(measured) > y.high,
    )


def error_over_steps(errors: StepErrors) -> Plot:
    step = Axis.over([0, errors.ends[-1]], least_step=1, steps=8).step
    x, y = Axis(0, errors.ends[-1] + 0.5, step), _decibel_axis(errors.sqnr_db)
    corners = (
        f"{x.at(end)} {y.at(db)}" for end, db in zip(errors.ends, errors.sqnr_db, strict=True)
    )
    return Plot(x, y, line=f"M{'L'.join(corners)}", is_capped=max(errors.sqnr_db) > y.high)


def search(steps: Sequence[Step]) -> Plot | None:
    """Plot SQNR against time, for the search's steps that have both measured."""
    measured = [
        (place, step, step.relative_time, step.sqnr_db)
        for place, step in enumerate(steps, 1)
        if step.relative_time is not None and step.sqnr_db is not None
    ]
    if not measured:
        return None
    x = Axis.over([0, 1.05, *(time for _, _, time, _ in measured)], steps=6)
    y = _decibel_axis([db for *_, db in measured])
    points: list[Point] = []
    for place, step, time, db in sorted(measured, key=lambda row: (not row[1].kept, -row[0])):
        left, top = x.at(time), y.at(db)
        is_crowded = any(
            p.is_labelled and abs(p.x - left) < _SAME_SPOT[0] and abs(p.y - top) < _SAME_SPOT[1]
            for p in points
        )
        points.append(Point(left, top, place, step, not is_crowded))
    # Reversed, so that the kept steps are drawn on top.
    return Plot(x, y, points=points[::-1], is_capped=any(db > y.high for *_, db in measured))


def tradeoff(found: Tradeoff) -> Plot:
    """Plot agreement against speed-up, or against the work in integers if nothing was timed."""
    points = found.points
    speeds = [p.speedup if found.is_timed else 100 * (p.integer_mac_share or 0) for p in points]
    estimates = [(at, p.estimate) for at, p in zip(speeds, points, strict=True) if p.estimate]
    x = Axis.close_around(speeds)
    shown = [100, 99, *(p.agreement for p in points), *(value for _, value in estimates)]
    y = Axis.over(
        [*shown, max(0, 2 * min(shown) - 100, min(p.interval[0] for p in points))], upward=True
    )
    corners = [f"{x.at(at)} {y.at(value)}" for at, value in sorted(estimates)]
    marks = [
        Mark(x.at(at), *map(y.at, (point.agreement, *point.interval)))
        for at, point in zip(speeds, points, strict=True)
    ]
    return Plot(x, y, line=f"M{'L'.join(corners)}h0" if corners else "", marks=marks)


def histogram(tensor: TensorReport) -> Plot | None:
    """Plot a tensor's histogram on a log scale, which shows the rare values that are clipped."""
    low, high = tensor.seen_range
    if not any(tensor.counts) or not math.isfinite(high - low):
        return None
    x = Axis.close_around([*tensor.seen_range, *tensor.chosen_range])
    decades = max(1, math.ceil(math.log10(max(tensor.counts))))
    y = DecadeAxis(-0.5, decades, math.ceil(decades / 4), upward=True)  # a count of 1 still shows
    width = (high - low) / len(tensor.counts)
    bins = (
        f"V{y.at(math.log10(count)) if count else 100}H{x.at(low + place * width)}"
        for place, count in enumerate(tensor.counts, 1)
    )
    return Plot(x, y, area=f"M{x.at(low)} 100{''.join(bins)}V100Z")


def channel_ranges(tensor: TensorReport) -> Plot | None:
    ranges = tensor.channel_ranges
    if len(ranges) < 2:
        return None
    channels = max(tensor.channels, len(ranges))
    x = Axis(-0.5, channels - 0.5, Axis.over([0, channels], least_step=1).step)
    ends = [end for pair in (tensor.chosen_range, *ranges) for end in pair]
    y = Axis.close_around(ends, upward=True)
    width = channels / len(ranges)
    bars = (
        f"M{x.at(x.low + (place + 0.1) * width)} {y.at(low)}V{y.at(high)}"
        f"H{x.at(x.low + (place + 0.9) * width)}V{y.at(low)}Z"
        for place, (low, high) in enumerate(ranges)
    )
    return Plot(x, y, area="".join(bars))


def _decibel_axis(measured: Sequence[float]) -> Axis:
    """Make an axis for SQNR that always holds the verdict's thresholds."""
    shown = [min(db, CEILING_DB) for db in measured]
    return Axis.over([DEGRADED_DB - 1, GOOD_DB + 1, *shown], upward=True, steps=8)
