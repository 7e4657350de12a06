"""How the error of a model with state develops over the steps of a sequence."""

from collections.abc import Iterable

import numpy as np
from pydantic import BaseModel

from quantline.data.samples import Item
from quantline.data.steps import Stepping
from quantline.metrics.metric import Felt, Metric
from quantline.metrics.signal import Energy, aligned
from quantline.signature import Array, Outputs

_MOST_POINTS = 48


class StepErrors(BaseModel):
    """Each point is the noise in some neighbouring steps, against the mean signal of all steps."""

    output: str
    unit: str  # step or token
    ends: list[int]  # the last step of each point, counted from 1
    sqnr_db: list[float]


class ErrorBySteps(Metric[Array, StepErrors | None]):
    def __init__(self, output: str, stepping: Stepping, felt: Felt) -> None:
        self._output, self._stepping, self._felt = output, stepping, felt

    def compare(self, item: Item, expected: Outputs, actual: Outputs) -> Array:
        """Return the signal, the noise and the count of values in each step: [3, steps]."""
        was, now = aligned(*(side[self._output] for side in self._felt(item, expected, actual)))
        axis, count = self._stepping.step_axis(was), self._stepping.length(dict(item.feed))
        size = was.shape[axis]
        steps = np.arange(size) * count // (size or 1)
        if self._stepping.unit == "token":  # it may score only the last positions
            steps = np.arange(size) + max(count - size, 0)
        others = tuple(n for n in range(was.ndim) if n != axis)
        terms = np.square(was), np.square(now - was), np.ones_like(was)
        return np.array([np.bincount(steps, term.sum(others), count) for term in terms])

    def summarize(self, rows: Iterable[Array]) -> StepErrors | None:
        rows = list(rows)
        count = max(row.shape[1] for row in rows)
        signal, noise, values = sum(
            np.pad(row, ((0, 0), (0, count - row.shape[1]))) for row in rows
        )  # type: ignore[misc]
        parts = [
            p for p in np.array_split(np.arange(count), min(count, _MOST_POINTS)) if values[p].any()
        ]
        if len(parts) < 2:
            return None
        power = signal.sum() / values.sum()
        return StepErrors(
            output=self._output,
            unit=self._stepping.unit,
            ends=[int(part[-1]) + 1 for part in parts],
            sqnr_db=[Energy(power * values[p].sum(), 0, noise[p].sum()).sqnr_db for p in parts],
        )
