"""`TaskMetric`: the base of the metrics that add scores up to the figures of an `Evaluation`."""

import heapq
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from quantline.config.schema import Config
from quantline.data.images import ImageReader
from quantline.data.labels import Labels
from quantline.data.padding import without_padding
from quantline.data.samples import Item
from quantline.metrics.figures import (
    ChangedSample,
    Evaluation,
    Figure,
    Score,
    TaskFigure,
    figure_of,
)
from quantline.metrics.metric import Metric
from quantline.metrics.output_kinds import Kind, answer, kind_of
from quantline.metrics.outputs import judged_outputs
from quantline.metrics.signal import Energy
from quantline.signature import InputSpec, Outputs, shape_text

_CHANGED_SAMPLES = 10
_FEW_SAMPLES = 30  # with fewer, an interval is too wide to tell two models apart


@dataclass(frozen=True)
class GroundTruth:
    """What the user knows to be right about the items of `data_dir`."""

    items: Sequence[Item] = ()
    labels: Labels = field(default_factory=Labels)  # from a text file, or from the subfolders
    path: Path | None = None  # the key `labels`; a task with labels of another form reads it
    images: ImageReader | None = None  # how the items become inputs, if they are images


@dataclass(frozen=True)
class Task:
    """What is known when a metric is made."""

    config: Config
    inputs: Sequence[InputSpec]
    examples: Sequence[tuple[Item, Outputs]]  # the float model's outputs on a few items
    truth: GroundTruth = field(default_factory=GroundTruth)
    has_state: bool = False

    @property
    def metric(self) -> str | None:
        """As the config names it."""
        return self.config.evaluation_parameters.metric

    @property
    def outputs(self) -> Outputs:
        return self.examples[0][1]

    @property
    def labels(self) -> Labels:
        return self.truth.labels

    def threshold(self, default: float) -> float:
        return self.config.evaluation_parameters.score_threshold or default

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        """What each judged output seems to be."""
        return {name: kind_of(name, self.outputs[name]) for name in judged_outputs(self.outputs)}

    @property
    def shapes(self) -> str:
        """The outputs' shapes, for a message."""
        return "; ".join(f"{n} is {shape_text(self.outputs[n].shape)}" for n in self.kinds)


@dataclass(frozen=True)
class Row:
    """One item's result."""

    scores: Sequence[Score]  # which make the figures
    decisions: Sequence[Score] = ()  # which make the agreement
    sqnr_db: float = 0.0
    # Called only for the few that changed most. None where the float model is scored alone.
    describe: Callable[[], ChangedSample] | None = None

    @property
    def change(self) -> tuple[float, float, float]:
        first = sum(score.loss for score in self.scores if score.name == self.scores[0].name)
        return abs(first), sum(abs(score.loss) for score in self.decisions), -self.sqnr_db


class TaskMetric(Metric[Row, Evaluation]):
    """A metric whose subclass gives each item's `scores`. Those of one name make one figure."""

    needs_two_models = False  # true if it has nothing to say of the float model alone
    sought = "anything"  # what a model must find for there to be something to count

    def __init__(self, kinds: dict[str, Kind], notes: Sequence[str] = ()) -> None:
        """Take the outputs to read in `kinds`. The first is shown as an item's answer."""
        self.kinds, self.notes = kinds, notes

    @abstractmethod
    def scores(self, item: Item, expected: Outputs, actual: Outputs) -> Iterator[Score]: ...

    def label(self, item: Item) -> str | None:
        return None

    def doubts(self, figures: Sequence[Figure]) -> list[str]:
        """Return warnings about figures that may mislead."""
        return []

    def task_figure(self, agreements: Sequence[Figure], samples: int) -> TaskFigure | None:
        return None

    def felt(self, item: Item, expected: Outputs, actual: Outputs) -> tuple[Outputs, Outputs]:
        """Return both models' outputs, less the values that no decision reads."""
        return unpadded(item, expected, actual)

    def compare(self, item: Item, expected: Outputs, actual: Outputs) -> Row:
        scores = list(self.scores(item, expected, actual))
        if actual is expected:
            return Row(scores)
        name, kind = next(iter(self.kinds.items()))
        answers = (answer(kind, outputs[name], expected[name]) for outputs in (expected, actual))
        sqnr_db = self.sqnr_db(item, expected, actual)
        return Row(scores, (), sqnr_db, partial(self.changed, item, sqnr_db, *answers))

    def sqnr_db(self, item: Item, expected: Outputs, actual: Outputs) -> float:
        expected, actual = self.felt(item, expected, actual)
        return min(Energy.between(expected[name], actual[name]).sqnr_db for name in self.kinds)

    def changed(self, item: Item, sqnr_db: float, before: str, after: str) -> ChangedSample:
        return ChangedSample(
            sample=item.name,
            sqnr_db=sqnr_db,
            label=self.label(item),
            float_answer=before,
            answer=after,
            text=item.text,
        )

    def summarize(self, rows: Iterable[Row]) -> Evaluation:
        return self.evaluation(rows)

    def evaluation(
        self, rows: Iterable[Row], first: Callable[[], list[Figure]] = list
    ) -> Evaluation:
        """Add the rows up. `first` then gives any figures that are no sums of scores."""
        scores, decisions, changed, samples = list[Score](), list[Score](), list[Row](), 0
        for row in rows:
            samples += 1
            scores += row.scores
            decisions += row.decisions
            if row.describe:
                changed = heapq.nlargest(_CHANGED_SAMPLES, [*changed, row], lambda r: r.change)
        figures = first() + figures_of(scores)
        warnings = [*self.notes, *self.doubts(figures)]
        if self.needs_two_models and not changed:
            figures = []
            warnings.append(
                "The float model ran, but there is nothing to score it against. "
                "Give labels, class folders or your own metric."
            )
        elif not figures:
            warnings.append(
                f"Neither model found {self.sought} in any sample, so nothing was measured. "
                "Use samples on which the model finds something, and check the transformers."
            )
        elif samples < _FEW_SAMPLES:
            warnings.append(f"{samples} sample(s) say little. Evaluate on a few hundred or more.")
        return Evaluation(
            samples=samples,
            figures=figures,
            changed_most=[row.describe() for row in changed if row.describe],
            warnings=warnings,
            task=self.task_figure(figures_of(decisions), samples),
        )


def figures_of(scores: Iterable[Score]) -> list[Figure]:
    by_name: dict[str, list[Score]] = {}
    for score in scores:
        by_name.setdefault(score.name, []).append(score)
    return [figure for group in by_name.values() if (figure := figure_of(group))]


def unpadded(item: Item, expected: Outputs, actual: Outputs) -> tuple[Outputs, Outputs]:
    return without_padding(item.feed, expected), without_padding(item.feed, actual)
