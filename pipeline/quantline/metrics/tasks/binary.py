"""Scores that each decide yes or no at a threshold: one of them, or one for each of many labels."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from quantline.data.samples import Item
from quantline.errors import QuantlineError
from quantline.metrics.amplification import sigmoid
from quantline.metrics.figures import ChangedSample, Score
from quantline.metrics.output_kinds import are_shares, sums_to_one
from quantline.metrics.tasks.base import Row, Task
from quantline.metrics.tasks.decisions import Decisions
from quantline.signature import Array, Outputs

_SAME = "same side of the threshold"
_SHOWN, _CHANGED, _MANY = 6, 3, 32


def make_metric(task: Task, name: str) -> "Binary":
    outputs = [output for output, kind in task.kinds.items() if kind != "labels"]
    if not outputs:
        raise QuantlineError(
            f"binary needs an output of scores, but {task.shapes}, in integers. Export the model "
            "without its last comparison, or cut that off with output_nodes."
        )
    return Binary(task, min(outputs, key=lambda output: task.outputs[output].size))


class Binary(Decisions[Array]):
    """A reading holds the probabilities of yes."""

    name, noun, lead, decisive = "binary", "yes-or-no decisions", _SAME, (_SAME,)

    def __init__(self, task: Task, output: str) -> None:
        super().__init__(task, {output: "values"})
        seen = [outputs[output] for _, outputs in task.examples]
        self._are_logits, self._threshold = not all(map(are_shares, seen)), task.threshold(0.5)
        self._are_pairs = seen[0].shape[-1:] == (2,) and (
            self._are_logits or all(sums_to_one(scores, -1) for scores in seen)
        )
        folders = task.labels.folders
        self._by_folder = {folder: n for n, folder in enumerate(folders) if len(folders) == 2}
        self.has_labels = bool(self._by_folder or (task.labels.by_item and not folders))

    def read(self, item: Item, outputs: Outputs) -> Array:
        scores = outputs[self.output].astype(np.float64)
        if self._are_pairs:  # no, then yes
            scores = scores[..., 1] - self._are_logits * scores[..., 0]
        return np.ravel(sigmoid(scores) if self._are_logits else scores)

    def agreement(self, wanted: Array, found: Array) -> Iterator[Score]:
        was, now = wanted > self._threshold, found > self._threshold
        yield Score(_SAME, "share", was.size, int(np.sum((was == now) & ~np.isnan(found))))
        yield Score("float's positives found again", "share", int(was.sum()), int(now[was].sum()))

    def answer(self, reading: Array) -> str:
        if reading.size == 1:
            return f"{'yes' if reading[0] > self._threshold else 'no'} ({reading[0]:.1%})"
        places = np.flatnonzero(reading > self._threshold)
        listed = " ".join(map(str, places[:_SHOWN])) + " …" * (len(places) > _SHOWN)
        return f"yes at {listed}" if listed else "no"

    def row(self, item: Item, wanted: Array, found: Array, sqnr_db: float) -> Row:
        """Of many scores, such as a stream's, show those whose decision changed."""
        row = super().row(item, wanted, found, sqnr_db)
        places = np.flatnonzero((wanted > self._threshold) != (found > self._threshold))[:_CHANGED]
        if (describe := row.describe) is None or wanted.size <= _MANY or not places.size:
            return row

        def with_changes() -> ChangedSample:
            before, after = (
                ", ".join(f"{s[n]:.0%} at {n}" for n in places) for s in (wanted, found)
            )
            return describe().model_copy(update={"float_answer": before, "answer": after})

        return replace(row, describe=with_changes)

    def accuracy(self, item: Item, wanted: Array, found: Array) -> Iterator[Score]:
        if (label := self._labels.get(item.name)) is None:
            return
        truth = [self._by_folder[label.text]] * wanted.size if self._by_folder else label.indices
        if truth is None or len(truth) != wanted.size or not set(truth) <= {0, 1}:
            raise QuantlineError(
                f"{label.origin}: the label of {item.name} is {label.text!r}. Write 0 or 1 for "
                f"each of its {wanted.size} score(s)."
            )
        was, now = ((scores > self._threshold) == truth for scores in (wanted, found))
        if wanted.size == 1:
            yield Score("accuracy", "correct", bool(was[0]), bool(now[0]))
        else:
            yield Score("accuracy", "hits", int(was.sum()), int(now.sum()), (was.size, was.size))
