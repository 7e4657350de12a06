"""`Decisions`: a metric that knows what the user acts on, so that it can steer the search."""

import copy
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

from quantline.data.samples import Item
from quantline.metrics.amplification import GAINS, Amplifier
from quantline.metrics.figures import ChangedSample, Figure, Score, TaskFigure
from quantline.metrics.metric import Felt, Metric
from quantline.metrics.output_kinds import Kind
from quantline.metrics.pictures import as_jpeg, picture_of, reduced
from quantline.metrics.tasks.agreement import agreement
from quantline.metrics.tasks.base import Row, Task, TaskMetric, unpadded
from quantline.signature import Array, Outputs

Reading = TypeVar("Reading")
Tally = list[list[Score]]  # one item's scores against the float model, at each of the `GAINS`


@dataclass(frozen=True)
class Guess:
    """A task that the config does not name."""

    metric: str
    reason: str
    is_plain: bool = True  # if not, it is reported and budgets use it, but it moves no default


class Decisions(TaskMetric, Generic[Reading]):
    """A subclass says how outputs are `read`, and how far two readings are in `agreement`."""

    name: str  # as a config gives it
    noun: str  # its decisions, in the plural
    decisive: tuple[str, ...]  # names of scores; the lowest of their figures is the agreement
    lead: str  # the score that comes first without labels, and that max_accuracy_drop steers by
    # The % that the search keeps with no budget, unless the SQNR of all values is high anyway.
    default_agreement: float | None = 99
    felt_part = "without padding"  # what `felt` gives, as the report says after an output's name
    compares_items = False  # true if an item's decision depends on the other items
    has_labels = False
    labels_itself = False  # true if the samples alone give figures of accuracy, as a text does
    guess: Guess | None = None

    def __init__(self, task: Task, kinds: dict[str, Kind], notes: Sequence[str] = ()) -> None:
        super().__init__(kinds, notes)
        self.inputs, self.output = task.inputs, next(iter(kinds))
        self._labels = task.labels.by_item
        self._others = {name: kind for name, kind in task.kinds.items() if name not in kinds}

    @abstractmethod
    def read(self, item: Item, outputs: Outputs) -> Reading:
        """Reduce one model's outputs to its decisions."""

    @abstractmethod
    def agreement(self, wanted: Reading, found: Reading) -> Iterator[Score]:
        """Score the quantized model's reading against the float model's."""

    @abstractmethod
    def answer(self, reading: Reading) -> str: ...

    def accuracy(self, item: Item, wanted: Reading, found: Reading) -> Iterator[Score]:
        """Score both readings against the item's label. It is called only if `has_labels`."""
        return iter(())

    def draw(self, pixels: Array, wanted: Reading, found: Reading) -> list[str]:
        return [as_jpeg(reduced(pixels))]

    def amplifier(self, expected: Outputs, actual: Outputs) -> Amplifier:
        return Amplifier(expected, actual, self.kinds)

    @property
    def needs_two_models(self) -> bool:  # type: ignore[override]
        return not self.has_labels

    @property
    def is_known(self) -> bool:
        """Whether the config names the task, or the outputs leave no doubt."""
        return self.guess is None or self.guess.is_plain

    @property
    def counts_decisions(self) -> bool:
        """Whether its agreement is a share of decisions, which may lower the verdict."""
        return True

    def without_labels(self) -> Self:
        """Return a copy for calibration samples, whose names may be those of labelled items."""
        plain = copy.copy(self)
        plain.has_labels, plain._labels, plain.notes = False, {}, ()
        return plain

    def task_figure(self, agreements: Sequence[Figure], samples: int) -> TaskFigure | None:
        if (lowest := min(agreements, key=lambda figure: figure.value, default=None)) is None:
            return None
        return TaskFigure(
            metric=self.name,
            decisions=self.noun,
            agreement=lowest.value,
            interval=lowest.interval,
            samples=samples,
            guess=self.guess.reason if self.guess else None,
            judged=self.is_known and self.counts_decisions,
        )

    def label(self, item: Item) -> str | None:
        label = self._labels.get(item.name) if self.has_labels else None
        return label.text if label else None

    def scores(self, item: Item, expected: Outputs, actual: Outputs) -> Iterator[Score]:
        return iter(self.compare(item, expected, actual).scores)

    def compare(self, item: Item, expected: Outputs, actual: Outputs) -> Row:
        wanted = self.read(item, expected)
        if actual is expected:
            return Row(list(self.accuracy(item, wanted, wanted)) if self.has_labels else [])
        row = self.row(item, wanted, self.read(item, actual), self.sqnr_db(item, expected, actual))
        return self.with_other_outputs(row, expected, actual)

    def row(self, item: Item, wanted: Reading, found: Reading, sqnr_db: float) -> Row:
        agreed = sorted(self.agreement(wanted, found), key=lambda score: score.name != self.lead)
        decisions = [score for score in agreed if score.name in self.decisive]

        def describe() -> ChangedSample:
            sample = self.changed(item, sqnr_db, self.answer(wanted), self.answer(found))
            sample.is_changed = any(score.loss for score in decisions)
            if sample.is_changed and (pixels := self.picture(item)) is not None:
                sample.pictures = self.draw(pixels, wanted, found)
            return sample

        scores = list(self.accuracy(item, wanted, found)) if self.has_labels else agreed
        return Row(scores, decisions, sqnr_db, describe)

    def with_other_outputs(self, row: Row, expected: Outputs, actual: Outputs) -> Row:
        """Add a figure for each further output, as a guessed task may not be all that counts."""
        if not self.guess or self.has_labels or len(expected) == len(self.kinds):
            return row
        named = [(self.output, score) for score in row.scores]
        for name, kind in self._others.items():
            named += [(name, score) for score in agreement(kind, expected[name], actual[name])]
        return replace(row, scores=[replace(s, name=f"{name}: {s.name}") for name, s in named])

    def picture(self, item: Item) -> Array | None:
        pictures = (picture_of(s, item.feed[s.name]) for s in self.inputs if s.name in item.feed)
        return next((found[0] for found in pictures if found), None)

    def tally(self, item: Item, expected: Outputs, actual: Outputs) -> Any:
        """Score one item with its error amplified. `tallies` completes what this returns."""
        wanted, amplifier = self.read(item, expected), self.amplifier(expected, actual)
        gains = GAINS if amplifier.is_possible else GAINS[:1]
        return [list(self.agreement(wanted, self.read(item, amplifier(g)))) for g in gains]

    def tallies(self, rows: Sequence[Any]) -> list[Tally]:
        return list(rows)


class Tallies(Metric[Any, list[Tally]]):
    """The metric from which `estimate_share_lost` and `estimate_drop` work."""

    def __init__(self, decisions: Decisions[Any]) -> None:
        self._decisions, self.is_thread_safe = decisions, decisions.is_thread_safe

    def compare(self, item: Item, expected: Outputs, actual: Outputs) -> Any:
        return self._decisions.tally(item, expected, actual)

    def summarize(self, rows: Iterable[Any]) -> list[Tally]:
        return self._decisions.tallies(list(rows))


def felt_by(decisions: Decisions[Any] | None) -> Felt:
    """Return what picks the values that count. Whatever the task is, padding does not."""
    return decisions.felt if decisions and decisions.is_known else unpadded
