"""Classification: top-1 and top-5 accuracy with labels, or agreement with float without them."""

from collections.abc import Iterator, Sequence

from quantline.data.labels import Labels
from quantline.data.samples import Item
from quantline.errors import QuantlineError
from quantline.metrics.figures import Figure, Score
from quantline.metrics.output_kinds import class_scores
from quantline.metrics.tasks.agreement import Agreement, is_among_top
from quantline.metrics.tasks.base import Task, TaskMetric
from quantline.signature import Outputs


def make_metric(task: Task) -> TaskMetric:
    """Make top-k accuracy, or agreement with float if there are no labels or no classes."""
    kinds, labels, top = task.kinds, task.labels, 5 if task.metric == "top5" else 1
    is_asked = bool(task.metric or task.has_label_file)
    counts = {
        name: scores.shape[1]
        for name in sorted(kinds, key=lambda name: kinds[name] != "classes")
        if (is_asked or kinds[name] == "classes")
        and (scores := class_scores(task.outputs[name])) is not None
    }
    if not counts:
        if is_asked:
            raise QuantlineError(
                f"top-1 and top-5 need an output of [batch, classes], but {task.shapes}. Remove "
                "labels and metric to compare with the float model, or give your own "
                "module:function."
            )
        return Agreement(kinds)
    output, classes = next(iter(counts.items()))
    notes = []
    if _are_named(labels) and len(labels.folders) != classes:
        notes.append(
            f"The {len(labels.folders)} subfolders are not taken for classes, as {output} has "
            f"{classes}. Name each after its class index, or give labels."
        )
        if is_asked:
            raise QuantlineError(notes[0])
    elif labels.by_item:
        return Accuracy(output, classes, labels, top)
    elif is_asked:
        notes.append(f"There are no labels, so {task.metric} is agreement with the float model.")
    return Agreement({output: "classes"} if is_asked else kinds, top, notes)


class Accuracy(TaskMetric):
    def __init__(self, output: str, classes: int, labels: Labels, top: int) -> None:
        super().__init__({output: "classes"})
        self._output, self._classes = output, classes
        self._tops = (5, 1) if top == 5 else (1, 5) if classes > 5 else (1,)
        self._labels, self._indices = labels, _class_indices(labels, output, classes)

    def scores(self, item: Item, expected: Outputs, actual: Outputs) -> Iterator[Score]:
        if (indices := self._indices.get(item.name)) is None:
            return
        wanted, found = (o[self._output].reshape(-1, self._classes) for o in (expected, actual))
        if self._labels.from_folders:
            indices = indices * len(wanted)
        if len(indices) != len(wanted):
            raise QuantlineError(
                f"{self._labels.by_item[item.name].origin} gives {item.name} {len(indices)} "
                f"label(s), but the file holds {len(wanted)} item(s). Write one class index for "
                "each; if the line has other columns, add a header that names `file` and `label`."
            )
        for top in self._tops:
            for index, *rows in zip(indices, wanted, found, strict=True):
                was_right, is_right = (is_among_top(index, row, top) for row in rows)
                yield Score(f"top-{top}", "correct", was_right, is_right)

    def label(self, item: Item) -> str | None:
        indices = self._indices.get(item.name)
        return None if indices is None else " ".join(map(str, indices))

    def doubts(self, figures: Sequence[Figure]) -> list[str]:
        top1 = figures[self._tops.index(1)].float_value or 0.0
        chance = 100 / self._classes
        if top1 > chance + 0.1 * (100 - chance):
            return []
        return [
            f"The float model has {top1:.1f}% top-1, near chance ({chance:.2g}%), so the drop says "
            "little. Check that the labels count from 0 in the model's order, and the "
            "transformers, colour order, mean_value and scale_value."
        ]


def _are_named(labels: Labels) -> bool:
    return not all(folder.isdecimal() for folder in labels.folders)


def _class_indices(labels: Labels, output: str, classes: int) -> dict[str, list[int]]:
    if _are_named(labels):
        index_of = {folder: index for index, folder in enumerate(labels.folders)}
        return {name: [index_of[label.text]] for name, label in labels.by_item.items()}
    indices = {}
    for name, label in labels.by_item.items():
        if (found := label.indices) is None:
            raise QuantlineError(
                f"{label.origin}: the label of {name}, {label.text!r}, is no class index. Write a "
                "whole number; if the line has other columns, add a header that names `file` and "
                "`label`."
            )
        if outside := [index for index in found if not 0 <= index < classes]:
            remedy = "If they count from 1, subtract 1." if outside[0] == classes else "Correct it."
            raise QuantlineError(
                f"{label.origin}: {name} has the label {outside[0]}, but {output} has classes 0 "
                f"to {classes - 1}. {remedy}"
            )
        indices[name] = found
    return indices
