"""A class for each position: `tokens` reads them as they are, and `ctc` collapses them to text."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from quantline.data.padding import real_positions
from quantline.data.samples import Item
from quantline.errors import QuantlineError
from quantline.metrics.figures import Score
from quantline.metrics.tasks.agreement import SAME_POSITION, best_class
from quantline.metrics.tasks.base import Task
from quantline.metrics.tasks.decisions import Decisions
from quantline.metrics.tasks.vocabulary import Speller, read_vocabulary
from quantline.signature import Array, Outputs

_UNCHANGED = "unchanged sequences"
_LEAST_BLANKS = 0.25  # of the positions; no letter of any text is as common


class Line(NamedTuple):
    positions: Array  # the top class of each that is no padding
    symbols: tuple[int, ...]


def make_metric(task: Task, name: str) -> "Sequences":
    outputs = [
        n for n, kind in task.kinds.items() if kind != "labels" and task.outputs[n].ndim == 3
    ]
    if not outputs:
        raise QuantlineError(
            f"{name} needs an output of [batch, positions, classes], but {task.shapes}. "
            "Set metric to the model's task, or to your own module:function."
        )
    return Sequences(task, name, max(outputs, key=lambda output: task.kinds[output] == "tokens"))


def find_blank(task: Task, output: str) -> int | None:
    """Return the first or the last class, if it wins as many positions as a CTC blank does."""
    winners = np.concatenate([o[output].argmax(axis=-1).ravel() for _, o in task.examples])
    ends = (0, task.outputs[output].shape[-1] - 1)
    blank = max(ends, key=lambda end: np.sum(winners == end))
    return blank if np.mean(winners == blank) >= _LEAST_BLANKS else None


class Sequences(Decisions[list[Line]]):
    decisive = (_UNCHANGED,)

    def __init__(self, task: Task, name: str, output: str) -> None:
        super().__init__(task, {output: "tokens"})
        self.name, self.noun = name, "lines" if name == "ctc" else "sequences"
        self._blank = (find_blank(task, output) or 0) if name == "ctc" else None
        self._unit = "character" if name == "ctc" else "token"
        self._spell: Speller | None = None
        if path := task.config.evaluation_parameters.vocabulary:
            classes = task.outputs[output].shape[-1]
            self._spell, self.notes = read_vocabulary(path, classes, self._blank)
        self.has_labels = bool(task.labels.by_item) and not task.labels.from_folders
        self.lead = _UNCHANGED if task.metric else SAME_POSITION
        if self.has_labels:
            self.lead = f"{self._unit} error rate against float"

    def read(self, item: Item, outputs: Outputs) -> list[Line]:
        scores = outputs[self.output]
        real = real_positions(item.feed, self.output, scores)
        rows = best_class(scores, -1)
        if real is None and rows.shape[1] == 1:  # [positions, batch, classes]
            rows = rows.T
        lines = []
        for positions in rows if real is None else map(np.compress, real, rows):
            kept = np.ones(len(positions), bool)
            if self._blank is not None:
                kept = (np.diff(positions, prepend=self._blank) != 0) & (positions != self._blank)
            lines.append(Line(positions, tuple(positions[kept].tolist())))
        return lines

    def agreement(self, wanted: list[Line], found: list[Line]) -> Iterator[Score]:
        for was, now in zip(wanted, found, strict=True):
            yield Score(_UNCHANGED, "share", 1, was.symbols == now.symbols)
            edits, total = edit_distance(was.symbols, now.symbols), len(was.symbols)
            name = f"{self._unit} error rate against float"
            yield Score(name, "errors", 0, edits, (total, total))
            same = was.positions == now.positions
            yield Score(SAME_POSITION, "share", same.size, int(same.sum()))

    def accuracy(self, item: Item, wanted: list[Line], found: list[Line]) -> Iterator[Score]:
        if (label := self._labels.get(item.name)) is None:
            return
        read = [[symbol for line in lines for symbol in line.symbols] for lines in (wanted, found)]
        versions: dict[str, Sequence[Sequence[Hashable]]]
        if self._spell:
            texts = [label.text, *map(self._spell, read)]
            versions = {"character": texts, "word": [text.split() for text in texts]}
        elif label.indices:
            versions = {self._unit: [label.indices, *read]}
        else:
            raise QuantlineError(
                f"{label.origin}: the label of {item.name} is text, and the model gives class "
                "indices. Set vocabulary to the file of its symbols, or write the indices."
            )
        for unit, (truth, *answers) in versions.items():
            before, after = (edit_distance(truth, answer) for answer in answers)
            yield Score(f"{unit} error rate", "errors", before, after, (len(truth), len(truth)))
        yield Score(f"wholly right {self.noun}", "correct", not before, not after)

    def answer(self, reading: list[Line]) -> str:
        spell = self._spell or (lambda symbols: " ".join(map(str, symbols)))
        return " / ".join(spell(line.symbols) for line in reading)


def edit_distance(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    """Count the insertions, deletions and substitutions that turn one into the other."""
    if first == second:
        return 0
    codes = {symbol: code for code, symbol in enumerate({*first, *second})}
    others, steps = np.array([codes[symbol] for symbol in second]), np.arange(len(second) + 1)
    row = steps
    for done, symbol in enumerate(first, 1):
        row = np.append(done, np.minimum(row[1:] + 1, row[:-1] + (others != codes[symbol])))
        row = np.minimum.accumulate(row - steps) + steps  # insertions run along the row
    return int(row[-1])
