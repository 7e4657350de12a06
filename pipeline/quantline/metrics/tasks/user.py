"""Scoring with the user's own function, which the config names as `module:function`."""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from quantline.config.plugins import load_object
from quantline.config.schema import Config
from quantline.data.labels import Label
from quantline.data.samples import Item
from quantline.errors import QuantlineError
from quantline.metrics.figures import Figure, Score
from quantline.metrics.outputs import is_numeric
from quantline.metrics.tasks.base import Task, TaskMetric
from quantline.signature import Outputs


class UserMetric(TaskMetric):
    is_thread_safe = False

    def __init__(self, config: Config, task: Task) -> None:
        super().__init__(task.kinds)
        self._labels = task.labels.by_item
        self._reference = config.evaluation_parameters.metric or ""
        self._limit = config.quantization_parameters.max_accuracy_drop
        self._needs_label = task.has_label_file
        function = load_object(self._reference, config.folder)
        if not callable(function):
            raise QuantlineError(f"{self._reference} is not a function. {_SIGNATURE}")
        self._function = function

    def scores(self, item: Item, expected: Outputs, actual: Outputs) -> Iterator[Score]:
        if self._needs_label and item.name not in self._labels:
            return
        wanted = self._call(item, expected)
        found = wanted if actual is expected else self._call(item, actual)
        if wanted.keys() != found.keys():
            raise QuantlineError(
                f"{self._reference} gave other figures for the quantized model than for the float "
                f"one on {item.name}. Return the same names for both."
            )
        for name, value in wanted.items():
            is_verdict = isinstance(value, bool) and isinstance(found[name], bool)
            yield Score(name, "correct" if is_verdict else "own", value, found[name])

    def label(self, item: Item) -> str | None:
        return self._labels[item.name].text if item.name in self._labels else None

    def doubts(self, figures: Sequence[Figure]) -> list[str]:
        value = (figures[0].float_value or 0) if figures else 0
        if self._limit is None or not 0 < value <= min(1, self._limit):
            return []
        return [
            f"max_accuracy_drop is {self._limit:g} in the unit of {self._reference}, whose whole "
            "value is less. Return True or False, or 0 to 100, to count in percentage points."
        ]

    def _call(self, item: Item, outputs: Outputs) -> dict[str, float]:
        copies = {name: o.copy() if is_numeric(o) else o for name, o in outputs.items()}
        try:
            result = self._function(copies, _argument(self._labels.get(item.name)), item.path)
        except (Exception, SystemExit) as error:  # the user's code may raise anything
            raise QuantlineError(
                f"{self._reference} failed on {item.name}: {type(error).__name__}: {error}. "
                + _SIGNATURE
            ) from error
        named = result if isinstance(result, Mapping) else {self._reference.split(":")[1]: result}
        values = {}
        for name, value in named.items():
            if isinstance(value, np.ndarray | np.generic) and value.size == 1:
                value = value.item()
            if not isinstance(value, numbers.Real) or not math.isfinite(value):
                raise QuantlineError(
                    f"{self._reference} gave {value!r:.60} for {item.name}, which is no finite "
                    f"number. {_SIGNATURE}"
                )
            values[str(name)] = value if isinstance(value, bool) else float(value)
        return values


_SIGNATURE = (
    "Write it as `def score(outputs, label, path)`, returning a bool, a number, or a dict of them."
)


def _argument(label: Label | None) -> int | str | None:
    if label is None:
        return None
    indices = label.indices
    return indices[0] if indices and len(indices) == 1 else label.text
