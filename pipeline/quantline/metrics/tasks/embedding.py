"""Embeddings: whether each item keeps its nearest neighbour among the others, by cosine."""

import copy
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from quantline.data.padding import real_positions
from quantline.data.samples import Item
from quantline.errors import QuantlineError
from quantline.metrics.amplification import GAINS
from quantline.metrics.figures import Evaluation, Score
from quantline.metrics.output_kinds import class_scores
from quantline.metrics.tasks.agreement import MEAN_COSINE, mean_cosine
from quantline.metrics.tasks.base import Row, Task
from quantline.metrics.tasks.decisions import Decisions, Tally
from quantline.signature import Array, Outputs

_SAME_NEIGHBOUR = "same nearest neighbour"
_POOLED_NAME = re.compile(r"(sentence|text|image)_?emb|^embeddings?$", re.IGNORECASE)
_LEAST_VECTORS = 3  # with two, the neighbour is always the other one
_BLOCK = 512  # queries at a time, so that memory grows with the items and not with their square


class Reading(NamedTuple):
    vectors: Array  # [rows of the item, width], of length 1
    neighbours: Sequence[tuple[Item, int]] = ()  # for each row: the item, and the row among all


@dataclass(frozen=True)
class _Waiting(Row):
    """A row whose neighbours are not known until all items have run."""

    pair: tuple[Item, Array, Array] | None = None


def make_metric(task: Task, name: str) -> "Embedding":
    outputs = [n for n, kind in task.kinds.items() if kind != "labels" and task.outputs[n].size > 1]
    if not outputs:
        raise QuantlineError(
            f"embedding needs an output of [batch, width] or [batch, positions, width], but "
            f"{task.shapes}. Set metric to the model's task, or to your own module:function."
        )
    feed = task.examples[0][0].feed

    def preference(output: str) -> tuple[bool, ...]:
        # BERT's pooler_output is no sentence embedding, so its masked states come before it.
        array = task.outputs[output]
        is_masked = real_positions(feed, output, array) is not None
        is_vector = task.kinds[output] == "vectors"
        return bool(_POOLED_NAME.search(output)), is_vector, is_masked, array.ndim == 2

    return Embedding(task, max(outputs, key=preference))


class Embedding(Decisions[Reading]):
    name, noun, decisive = "embedding", "nearest neighbours", (_SAME_NEIGHBOUR,)
    # Two neighbours that are nearly as near often swap, and that seldom harms a search.
    default_agreement = 94
    compares_items = True

    def __init__(self, task: Task, output: str) -> None:
        super().__init__(task, {output: "vectors"})
        # Unless the config says that they are pooled, each position may be read on its own.
        self._pools = task.metric is not None
        self.lead = _SAME_NEIGHBOUR if self._pools else MEAN_COSINE
        self.felt_part = "after pooling" if self._pools else self.felt_part
        self.has_labels = bool(task.labels.by_item and (self._pools or task.truth.path))
        self._queries: int | None = None

    def scoring_only(self, count: int) -> "Embedding":
        """Return a copy for which the items after the first `count` are only neighbours."""
        limited = copy.copy(self)
        limited._queries = count
        return limited

    def read(self, item: Item, outputs: Outputs) -> Reading:
        return Reading(_unit(self._pooled(item, outputs[self.output])))

    def felt(self, item: Item, expected: Outputs, actual: Outputs) -> tuple[Outputs, Outputs]:
        first, second = super().felt(item, expected, actual)
        if self._pools and class_scores(expected[self.output]) is None:
            first[self.output] = self._pooled(item, expected[self.output])
            second[self.output] = self._pooled(item, actual[self.output])
        return first, second

    def agreement(self, wanted: Reading, found: Reading) -> Iterator[Score]:
        for (_, was), (_, now) in zip(wanted.neighbours, found.neighbours, strict=True):
            yield Score(_SAME_NEIGHBOUR, "share", 1, was == now)
        yield Score(MEAN_COSINE, "likeness", 1, mean_cosine(wanted.vectors, found.vectors))

    def accuracy(self, item: Item, wanted: Reading, found: Reading) -> Iterator[Score]:
        for pair in zip(wanted.neighbours, found.neighbours, strict=True):
            was_right, is_right = (self.label(other) == self.label(item) for other, _ in pair)
            yield Score("nearest neighbour has the same label", "correct", was_right, is_right)

    def answer(self, reading: Reading) -> str:
        names = [item.text or item.name for item, _ in reading.neighbours]
        return f"nearest: {'; '.join(names)}" if names else "no neighbour"

    def compare(self, item: Item, expected: Outputs, actual: Outputs) -> Row:
        wanted, found = self.tally(item, expected, actual)
        pair = replace(item, feed={}), wanted, wanted if actual is expected else found
        others = self.with_other_outputs(Row(()), expected, actual).scores
        return _Waiting(others, (), self.sqnr_db(item, expected, actual), pair=pair)

    def summarize(self, rows: Iterable[Row]) -> Evaluation:
        waiting = [(row, *row.pair) for row in rows if isinstance(row, _Waiting) and row.pair]
        rest, items, before, after = zip(*waiting, strict=True)
        complete = []
        for row, item, wanted, found in zip(
            rest,
            items,
            _with_neighbours(items, before),
            _with_neighbours(items, after),
            strict=True,
        ):
            own = self.row(item, wanted, found, row.sqnr_db)
            if wanted.vectors is found.vectors:
                own = Row(own.scores)
            elif row.scores:
                named = [replace(s, name=f"{self.output}: {s.name}") for s in own.scores]
                own = replace(own, scores=[*named, *row.scores])
            complete.append(own)
        return super().summarize(complete[: self._queries])

    def tally(self, item: Item, expected: Outputs, actual: Outputs) -> tuple[Array, Array]:
        return self.read(item, expected).vectors, self.read(item, actual).vectors

    def tallies(self, rows: Sequence[tuple[Array, Array]]) -> list[Tally]:
        items = [Item("", ())] * len(rows)
        wanted, by_gain = _with_neighbours(items, [old for old, _ in rows]), []
        for gain in GAINS:
            found = _with_neighbours(items, [_unit(old + gain * (new - old)) for old, new in rows])
            by_gain.append([list(self.agreement(*p)) for p in zip(wanted, found, strict=True)])
        return list(map(list, zip(*by_gain, strict=True)))

    def _pooled(self, item: Item, output: Array) -> Array:
        """Average over the positions that are no padding, or over a feature map's places."""
        output = np.atleast_2d(output).astype(np.float32)
        if (flat := class_scores(output)) is not None:
            return flat
        if output.ndim != 3:
            return np.asarray(output.reshape(*output.shape[:2], -1).mean(axis=2))
        real = real_positions(item.feed, self.output, output)
        real = (np.ones(output.shape[:2], bool) if real is None else real)[..., None]
        sums = np.where(real, output, 0).sum(axis=1)
        return np.asarray(sums / np.maximum(real.sum(axis=1), 1), np.float32)


def _unit(vectors: Array) -> Array:
    vectors = np.nan_to_num(vectors, posinf=0, neginf=0)
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30))


def _with_neighbours(items: Sequence[Item], vectors: Sequence[Array]) -> list[Reading]:
    owners = [item for item, rows in zip(items, vectors, strict=True) for _ in rows]
    if len(owners) < _LEAST_VECTORS or len({rows.shape[1] for rows in vectors}) > 1:
        return list(map(Reading, vectors))
    gallery, nearest = np.concatenate(vectors).astype(np.float64), list[int]()
    for start in range(0, len(gallery), _BLOCK):
        cosines = gallery[start : start + _BLOCK] @ gallery.T
        np.fill_diagonal(cosines[:, start:], -np.inf)
        nearest += cosines.round(12).argmax(axis=1).tolist()  # so that equal items always tie
    neighbours = ((owners[row], row) for row in nearest)
    return [Reading(rows, [next(neighbours) for _ in rows]) for rows in vectors]
