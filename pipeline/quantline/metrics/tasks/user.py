"""Scoring with the user's own function, which the config names as `module:function`."""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from quantline.config.schema import Config
from quantline.data.labels import Label
from quantline.data.samples import Item
from quantline.errors import QuantlineError
from quantline.metrics.amplification import GAINS
from quantline.metrics.figures import Figure, Score
from quantline.metrics.tasks.base import Row, Task
from quantline.metrics.tasks.decisions import Decisions, Tally
from quantline.metrics.tasks.user_function import UserFunction, copied
from quantline.signature import Outputs

KEPT = "share of the float model's score"
_USAGE = (
    "Write it as `def score(outputs, label, path)`, returning a bool, a number, a pair of counts "
    "(kept, total), or a dict of these. Add the parameter `float_outputs` to get those too."
)


class Counts(NamedTuple):
    kept: float
    total: float


Reading = dict[str, bool | float | Counts]


def compares_models(config: Config) -> bool:
    """Tell whether the config's own function asks for the float model's outputs."""
    function = UserFunction(config.evaluation_parameters.metric or "", config.folder, _USAGE)
    return "float_outputs" in function.parameters


class UserMetric(Decisions[Reading]):
    is_thread_safe, has_labels, default_agreement = False, True, None
    noun, decisive = "scores", (KEPT,)

    def __init__(self, task: Task) -> None:
        super().__init__(task, task.kinds)
        self.name = task.metric or ""
        self._function = UserFunction(self.name, task.config.folder, _USAGE)
        self._limit = task.config.quantization_parameters.max_accuracy_drop
        self._needs_label = task.truth.path is not None
        labelled = [pair for pair in task.examples if self._is_scored(pair[0])]
        first = self.read(*labelled[0]) if labelled else {}
        self.lead = next(iter(first), "")
        self.unit = 100 if isinstance(first.get(self.lead), bool | Counts) else 1  # of its figure

    @property
    def counts_decisions(self) -> bool:
        return self.unit == 100

    def without_labels(self) -> Self:
        plain = super().without_labels()
        plain.has_labels, plain._needs_label = True, False  # its scores are always its own
        return plain

    def read(self, item: Item, outputs: Outputs, expected: Outputs | None = None) -> Reading:
        result = self._function(
            item,
            copied(outputs),
            _argument(self._labels.get(item.name)),
            item.path,
            float_outputs=copied(expected or outputs),
            inputs=copied(item.feed),
            text=item.text,
        )
        named = result if isinstance(result, Mapping) else {self.name.split(":")[1]: result}
        return {str(name): self._checked(item, value) for name, value in named.items()}

    def agreement(self, wanted: Reading, found: Reading) -> Iterator[Score]:
        scores = list(_scores(wanted, found))
        for first in scores[:1]:
            whole = max(0, first.loss + first.value)  # the float model's own score
            yield Score(KEPT, "share", whole, min(whole, max(0, first.value)))
        yield from scores

    def accuracy(self, item: Item, wanted: Reading, found: Reading) -> Iterator[Score]:
        return _scores(wanted, found)

    def answer(self, reading: Reading) -> str:
        value = next(iter(reading.values()), "")
        if isinstance(value, Counts):
            return f"{value.kept:g} of {value.total:g}"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    def compare(self, item: Item, expected: Outputs, actual: Outputs) -> Row:
        if not self._is_scored(item):
            return Row(())
        wanted = self.read(item, expected)
        if actual is expected:
            return Row(list(_scores(wanted, wanted)))
        found = self._beside(item, wanted, actual, expected)
        return self.row(item, wanted, found, self.sqnr_db(item, expected, actual))

    def tally(self, item: Item, expected: Outputs, actual: Outputs) -> Tally:
        wanted, amplifier = self.read(item, expected), self.amplifier(expected, actual)
        tally = [list(self.agreement(wanted, self._beside(item, wanted, actual, expected)))]
        for gain in GAINS[1:] if amplifier.is_possible else ():
            try:
                found = self._beside(item, wanted, amplifier(gain), expected)
            except QuantlineError:  # it need not cope with values that no model would give
                return tally[:1]
            tally.append(list(self.agreement(wanted, found)))
        return tally

    def doubts(self, figures: Sequence[Figure]) -> list[str]:
        value = (figures[0].float_value or 0) if figures else 0
        if self._limit is None or not 0 < value <= min(1, self._limit):
            return []
        return [
            f"max_accuracy_drop is {self._limit:g} in the unit of {self.name}, whose whole "
            "value is less. Return True or False, or 0 to 100, to count in percentage points."
        ]

    def _is_scored(self, item: Item) -> bool:
        return not self._needs_label or item.name in self._labels

    def _beside(self, item: Item, wanted: Reading, actual: Outputs, expected: Outputs) -> Reading:
        found = self.read(item, actual, expected)
        forms = [{n: isinstance(v, Counts) for n, v in r.items()} for r in (wanted, found)]
        if forms[0] != forms[1]:
            raise QuantlineError(
                f"{self.name} gave other figures for the quantized model than for the float "
                f"one on {item.name}. Return the same names for both."
            )
        return found

    def _checked(self, item: Item, given: object) -> bool | float | Counts:
        is_pair = isinstance(given, tuple | list) and len(given) == 2
        parts: list[Any] = list(given) if isinstance(given, tuple | list) and is_pair else [given]
        parts = [
            p.item() if isinstance(p, np.ndarray | np.generic) and p.size == 1 else p for p in parts
        ]
        if not all(isinstance(part, numbers.Real) and math.isfinite(part) for part in parts):
            problem = "no finite number"
        elif is_pair and not 0 <= parts[0] <= parts[1]:
            problem = "no count and its total"
        elif is_pair:
            return Counts(*map(float, parts))
        else:
            return parts[0] if isinstance(parts[0], bool) else float(parts[0])
        raise QuantlineError(
            f"{self.name} gave {given!r:.60} for {item.name}, which is {problem}. {_USAGE}"
        )


def _scores(wanted: Reading, found: Reading) -> Iterator[Score]:
    for name, was in wanted.items():
        now = found[name]
        if isinstance(was, Counts) and isinstance(now, Counts):
            yield Score(name, "hits", was.kept, now.kept, (was.total, now.total))
        elif not (isinstance(was, Counts) or isinstance(now, Counts)):
            is_verdict = isinstance(was, bool) and isinstance(now, bool)
            yield Score(name, "correct" if is_verdict else "own", was, now)


def _argument(label: Label | None) -> int | str | None:
    if label is None:
        return None
    indices = label.indices
    return indices[0] if indices and len(indices) == 1 else label.text
