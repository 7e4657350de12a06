"""Per-sample scores, and the figure with its intervals that they add up to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel

from quantline.metrics.intervals import Interval, mean_interval, paired_shares, pooled_share, wilson
from quantline.signature import Array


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
    is_changed: bool | None = None  # whether a decision changed, if the task is known
    text: str | None = None  # the sentence that was fed
    # JPEG files in base64: what was fed, or that twice, with each model's decisions drawn on it.
    pictures: list[str] = []


class TaskFigure(BaseModel):
    """How many of the float model's decisions the quantized one keeps, in percent."""

    metric: str
    decisions: str  # what they are, in the plural
    agreement: float
    interval: tuple[float, float]  # 95%
    samples: int
    source: Literal["held_out", "given", "data_dir"] = "data_dir"
    # From the decisions' margins, which tell more than a count on few samples does.
    estimate: float | None = None
    estimate_error: float | None = None  # the standard one
    guess: str | None = None  # why this task, if the config does not name it
    judged: bool = True  # whether the verdict depends on it


class Evaluation(BaseModel):
    samples: int
    figures: list[Figure]  # max_accuracy_drop judges the first
    changed_most: list[ChangedSample]
    warnings: list[str] = []
    task: TaskFigure | None = None  # if the task is known, and there were decisions to count
    # Further samples of data_dir that steered the search, and how many models they have seen.
    choosing_samples: int = 0
    candidates_seen: int = 0


@dataclass(frozen=True, slots=True)
class Score:
    """One item's result for both models. Its `kind` says what the two numbers mean.

    `correct`: each model is right (1) or wrong (0). `own`: each has a value in the user's unit.

    `share`: `value` of `reference` things agree. `likeness`: `value` is 1 for equal outputs.

    `hits`, `errors`: each model has so many of them, out of its own one of the two `totals`.
    """

    name: str
    kind: Literal["correct", "own", "share", "likeness", "hits", "errors"]
    reference: float
    value: float
    totals: tuple[float, float] = (1, 1)

    @property
    def loss(self) -> float:
        """How much worse the quantized model is, in the unit of `value`."""
        loss = self.reference * self.totals[1] / (self.totals[0] or 1) - self.value
        return -loss if self.kind == "errors" else loss

    @property
    def whole(self) -> float:
        """What the loss is a share of."""
        return self.reference if self.kind in ("share", "likeness") else self.totals[1]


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
    if kind in ("hits", "errors"):
        return _rate(scores, reference, values)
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


def _rate(scores: Sequence[Score], reference: Array, values: Array) -> Figure | None:
    float_totals, totals = np.array([score.totals for score in scores], float).T
    if not (float_totals.any() and totals.any()):
        return None
    before, after = reference.sum() / float_totals.sum(), values.sum() / totals.sum()
    # To first order, a ratio of sums is the mean of these terms, one for each sample.
    old = before + (reference - before * float_totals) / float_totals.mean()
    new = after + (values - after * totals) / totals.mean()
    worsening = new - old if scores[0].kind == "errors" else old - new
    return Figure(
        name=f"{scores[0].name} (%)",
        float_value=100 * before,
        value=100 * after,
        interval=_percent(pooled_share(values, totals) if after <= 1 else mean_interval(new)),
        drop=100 * float(worsening.mean()),
        drop_interval=_percent(mean_interval(worsening)),
    )


def _percent(interval: Interval) -> Interval:
    return 100 * interval[0], 100 * interval[1]
