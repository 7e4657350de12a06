"""The contents of `_tradeoff.json`, and the table that `explore` prints."""

from pydantic import BaseModel
from rich.console import Console

from quantline.metrics.signal import Verdict
from quantline.report.console import literal
from quantline.report.terminal import make_table, print_indented

FORMAT_VERSION = 1


class Point(BaseModel):
    plan: str  # a file, relative to the JSON
    description: str
    chosen: bool  # whether `convert` picks it with this config
    agreement: float  # in percent
    interval: tuple[float, float]  # 95%
    estimate: float | None  # of the agreement, from the decisions' margins
    sqnr_db: float  # of the worst slice
    verdict: Verdict
    speedup: float
    size_mb: float
    integer_mac_share: float | None  # None if some work cannot be counted


class Tradeoff(BaseModel):
    format_version: int = FORMAT_VERSION
    model: str
    target: str
    metric: str | None  # None if the task is not known
    measure: str  # what `agreement` is
    is_timed: bool  # if not, the speed-ups say nothing about the target
    notes: list[str]
    points: list[Point]  # the fastest first


def print_tradeoff(console: Console, tradeoff: Tradeoff) -> None:
    has_estimates = any(point.estimate is not None for point in tradeoff.points)
    headers = ("Point", "Agreement", "95% interval", *["Estimate"] * has_estimates)
    figures, contents = [], []  # two tables, so that each fits in 80 columns
    for number, point in enumerate(tradeoff.points, 1):
        figures.append(
            (
                f"{number}{' (chosen)' * point.chosen}",
                f"{point.agreement:.1f}%",
                " to ".join(f"{end:.1f}" for end in point.interval),
                *["" if point.estimate is None else f"{point.estimate:.1f}%"] * has_estimates,
                f"{point.sqnr_db:.1f} dB",
                f"{point.speedup:.2f}×",
            )
        )
        size = f"{point.size_mb:.3g} MB"
        share = "unknown" if point.integer_mac_share is None else f"{point.integer_mac_share:.0%}"
        contents.append((str(number), point.description, size, share))
    print_indented(console, make_table((*headers, "SQNR", "Speed-up"), figures, text_columns=1))
    print_indented(console, make_table(("Point", "What it has", "Size", "Integers"), contents, 2))
    console.print()
    for note in tradeoff.notes:
        console.print(literal(note, "dim"), soft_wrap=True)
    console.print()
