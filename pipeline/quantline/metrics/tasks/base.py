"""`TaskMetric`: the base of the metrics that count a task's decisions."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from quantline.data.labels import Labels
from quantline.data.samples import Item
from quantline.metrics.figures import ChangedSample, Evaluation, Figure, Score, figure_of
from quantline.metrics.metric import Metric
from quantline.metrics.output_kinds import Kind, answer, kind_of
from quantline.metrics.outputs import judged_outputs
from quantline.metrics.signal import Energy
from quantline.signature import Outputs, shape_text

_CHANGED_SAMPLES = 10
_FEW_SAMPLES = 30  # with fewer, an interval is too wide to tell two models apart
_Row = tuple[list[Score], ChangedSample | None]


@dataclass(frozen=True)
class Task:
    """What is known when a metric is made."""

    metric: str | None  # as the config names it
    outputs: Outputs  # the float model's, on one item
    labels: Labels
    has_label_file: bool  # if not, any labels are the names of subfolders

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        """What each judged output seems to be."""
        return {name: kind_of(name, self.outputs[name]) for name in judged_outputs(self.outputs)}

    @property
    def shapes(self) -> str:
        """The outputs' shapes, for a message."""
        return "; ".join(f"{n} is {shape_text(self.outputs[n].shape)}" for n in self.kinds)


class TaskMetric(Metric[_Row, Evaluation]):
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

    def compare(self, item: Item, expected: Outputs, actual: Outputs) -> _Row:
        scores = list(self.scores(item, expected, actual))
        if actual is expected:
            return scores, None
        name, kind = next(iter(self.kinds.items()))
        return scores, ChangedSample(
            sample=item.name,
            sqnr_db=min(Energy.between(expected[n], actual[n]).sqnr_db for n in self.kinds),
            label=self.label(item),
            float_answer=answer(kind, expected[name], expected[name]),
            answer=answer(kind, actual[name], expected[name]),
        )

    def summarize(self, rows: Iterable[_Row]) -> Evaluation:
        by_name: dict[str, list[Score]] = {}
        changed: list[tuple[float, ChangedSample]] = []
        samples = 0
        for scores, sample in rows:
            samples += 1
            for one in scores:
                by_name.setdefault(one.name, []).append(one)
            if sample:
                loss = sum(score.loss for score in scores if score.name == scores[0].name)
                changed.append((abs(loss), sample))
                changed.sort(key=lambda pair: (-pair[0], pair[1].sqnr_db))
                del changed[_CHANGED_SAMPLES:]
        figures = [figure for scores in by_name.values() if (figure := figure_of(scores))]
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
        most = [sample for _, sample in changed]
        return Evaluation(samples=samples, figures=figures, changed_most=most, warnings=warnings)
