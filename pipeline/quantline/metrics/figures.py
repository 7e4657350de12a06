"""Per-sample scores, and the figure with its intervals that they add up to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel

from quantline.metrics.intervals import Interval, mean_interval, paired_shares, pooled_share, wilson


class Figure(BaseModel):
    """A metric in percent, or in the unit of the user's own. Intervals are 95%."""

    name: str
    float_value: float | None  # None where the metric is agreement with the float model
    value: float
    interval: tuple[float, float]
    drop: float
    drop_interval: tuple[float, float]


class ChangedSample(BaseModel):
    sample: str
    sqnr_db: float
    label: str | None
    float_answer: str
    answer: str


class Evaluation(BaseModel):
    samples: int
    figures: list[Figure]  # max_accuracy_drop judges the first
    changed_most: list[ChangedSample]
    warnings: list[str] = []


@dataclass(frozen=True, slots=True)
class Score:
    """One item's result for both models. Its `kind` says what the two numbers mean.

    `correct`: each model is right (1) or wrong (0). `own`: each has a value in the user's unit.

    `share`: `value` of `reference` things agree. `likeness`: `value` is 1 for equal outputs.
    """

    name: str
    kind: Literal["correct", "own", "share", "likeness"]
    reference: float
    value: float

    @property
    def loss(self) -> float:
        return self.reference - self.value


def figure_of(scores: Sequence[Score]) -> Figure | None:
    """Add the scores up to a figure, or return None if there was nothing to count."""
    name, kind = scores[0].name, scores[0].kind
    reference, values = np.array([(score.reference, score.value) for score in scores], float).T
    if kind in ("share", "likeness"):
        if not reference.any():
            return None
        value = 100 * float(values.sum() / reference.sum())
        bounds = pooled_share(values, reference) if kind == "share" else mean_interval(values)
        low, high = _percent((bounds[0], min(1.0, bounds[1])))
        return Figure(
            name=f"{name} (%)",
            float_value=None,
            value=value,
            interval=(low, high),
            drop=100 - value,
            drop_interval=(100 - high, 100 - low),
        )
    losses, unit = reference - values, 1
    if kind == "correct":
        name, unit = f"{name} (%)", 100
        lost, gained = int(np.sum(losses > 0)), int(np.sum(losses < 0))
        interval = _percent(wilson(float(values.mean()), len(values)))
        drop_interval = _percent(paired_shares(lost, gained, len(values)))
    else:
        interval, drop_interval = mean_interval(values), mean_interval(losses)
    return Figure(
        name=name,
        float_value=unit * float(reference.sum()) / len(values),
        value=unit * float(values.sum()) / len(values),
        interval=interval,
        drop=unit * float(losses.sum()) / len(values),
        drop_interval=drop_interval,
    )


def _percent(interval: Interval) -> Interval:
    return 100 * interval[0], 100 * interval[1]
