"""Classification: agreement on the top class, and top-1 and top-5 accuracy with labels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from quantline.data.class_list import ClassList
from quantline.data.label_lines import lines_of
from quantline.data.labels import Label, Labels
from quantline.data.samples import Item
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.metrics.figures import Figure, Score
from quantline.metrics.output_kinds import answer, class_scores
from quantline.metrics.tasks.agreement import is_among_top, top_class_agreement, top_class_name
from quantline.metrics.tasks.base import Task
from quantline.metrics.tasks.decisions import Decisions
from quantline.signature import Array, Outputs
from quantline.text import read_text

_LIST_THEM = "Set vocabulary to a file that lists the model's classes in order, one on each line."
_LAST_STEP = (
    "A sequence with one label is scored by its last step. To score every step, give labels with "
    "a class index for each."
)


def make_metric(task: Task, name: str) -> "Classes":
    kinds, labels = task.kinds, task.labels
    counts = {
        output: scores.shape[1]
        for output in sorted(kinds, key=lambda output: kinds[output] != "classes")
        if (scores := _rows(task.outputs[output], task.has_state)) is not None
    }
    if not counts:
        raise QuantlineError(
            f"top-1 and top-5 need an output of [batch, classes], but {task.shapes}. Set metric "
            "to the model's task, or to your own module:function."
        )
    output, classes = next(iter(counts.items()))
    with task.config.blaming("labels"):
        labels, notes = labels.for_classes(classes)
    if _are_names(labels) and (path := task.config.evaluation_parameters.vocabulary):
        with task.config.blaming("vocabulary"):
            labels, notes = _numbered_by_list(labels, path, classes)
    elif _are_names(labels) and not labels.from_folders:
        labels, notes = _numbered_in_order(labels, output, classes)
    elif _are_named(labels) and len(labels.folders) != classes:
        notes.append(
            f"The {len(labels.folders)} subfolders are not taken for classes, as {output} has "
            f"{classes}. Name each after its class index, or give labels."
        )
        if task.metric or task.truth.path:
            raise QuantlineError(notes[0])
        labels = Labels()
    elif task.metric and task.truth.items and not labels.by_item:
        notes.append(f"There are no labels, so {name} is agreement with the float model.")
    if task.has_state and any(len(label.words) == 1 for label in labels.by_item.values()):
        notes.append(_LAST_STEP)
    return Classes(task, name, output, classes, labels, notes)


def _rows(output: Array, has_state: bool) -> Array | None:
    """Return the scores as [rows, classes]. Steps may have been joined as [1, steps, classes]."""
    is_joined = has_state and output.ndim == 3 and len(output) == 1 and output.shape[-1] > 1
    return class_scores(output[0] if is_joined else output)


class Classes(Decisions[Array]):
    noun = "top classes"

    def __init__(
        self, task: Task, name: str, output: str, classes: int, labels: Labels, notes: list[str]
    ) -> None:
        super().__init__(task, {output: "classes"}, notes)
        self.name, self._classes, self._top = name, classes, 5 if name == "top5" else 1
        self.lead = top_class_name(self._top)
        self.decisive, self.has_labels = (self.lead,), bool(labels.by_item)
        self._tops = (5, 1) if self._top == 5 else (1, 5) if classes > 5 else (1,)
        self._truth, self._indices = labels, _class_indices(labels, output, classes)
        self._has_state = task.has_state

    def read(self, item: Item, outputs: Outputs) -> Array:
        scores = class_scores(output := outputs[self.output])
        return output.reshape(-1, self._classes) if scores is None else scores

    def agreement(self, wanted: Array, found: Array) -> Iterator[Score]:
        for top in sorted({self._top, 1}, reverse=True):
            yield from top_class_agreement(wanted, found, top)

    def answer(self, reading: Array) -> str:
        if self._has_state and self.has_labels:
            return f"{answer('classes', reading[-1:], reading)} at the end"
        return answer("classes", reading, reading)

    def accuracy(self, item: Item, wanted: Array, found: Array) -> Iterator[Score]:
        if (indices := self._indices.get(item.name)) is None:
            return
        if self._has_state and len(indices) == 1:  # early steps have not yet heard the word
            wanted, found = wanted[-1:], found[-1:]
        elif self._truth.from_folders:
            indices = indices * len(wanted)
        if len(indices) != len(wanted):
            raise QuantlineError(
                f"{self._truth.by_item[item.name].origin} gives {item.name} {len(indices)} "
                f"label(s), but the file holds {len(wanted)} item(s). Write one class index for "
                "each; if the line has other columns, add a header that names `file` and `label`."
            )
        for top in self._tops:
            for index, *rows in zip(indices, wanted, found, strict=True):
                was_right, is_right = (is_among_top(index, row, top) for row in rows)
                yield Score(f"top-{top}", "correct", was_right, is_right)

    def label(self, item: Item) -> str | None:
        indices = self._indices.get(item.name) if self.has_labels else None
        return None if indices is None else " ".join(map(str, indices))

    def doubts(self, figures: Sequence[Figure]) -> list[str]:
        if not self.has_labels:
            return []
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


def _are_names(labels: Labels) -> bool:
    given = labels.by_item.values()
    if labels.folders:
        return _are_named(labels)
    # Among numbers a word is rather a mistake, and several cells are rather several columns.
    names = sum(len(label.words) == 1 and not label.indices for label in given)
    return 2 * names > len(given)


def _numbered_by_list(labels: Labels, path: Path, classes: int) -> tuple[Labels, list[str]]:
    text = read_text(path, _LIST_THEM)
    names = {label.text for label in labels.by_item.values()}
    index_of, notes = ClassList(shown(path), lines_of(text.content)).indices(names, classes)
    for label in labels.by_item.values():
        if label.text not in index_of:
            raise QuantlineError(
                f"{shown(path)} does not list the class {label.text!r:.60} of {label.origin}. "
                "Spell it alike in both."
            )
    return _numbered(labels, index_of), text.notes + notes


def _numbered_in_order(labels: Labels, output: str, classes: int) -> tuple[Labels, list[str]]:
    names = sorted({label.text for label in labels.by_item.values()})
    first = next(iter(labels.by_item.values()))
    if len(names) != classes or len(set(map(str.casefold, names))) != classes:
        raise QuantlineError(
            f"{first.origin}: the label {first.text!r:.60} is no class index, and the labels do "
            f"not name each of the {classes} classes of {output} in one way. {_LIST_THEM} If the "
            "line has other columns, add a header that names `file` and `label`."
        )
    note = (
        f"The labels are names, and were numbered in sorted order, from {names[0]} as class 0 to "
        f"{names[-1]}. If the model has another order, set vocabulary to a file that lists it."
    )
    return _numbered(labels, {name: index for index, name in enumerate(names)}), [note]


def _numbered(labels: Labels, index_of: dict[str, int]) -> Labels:
    by_item = {
        name: Label((str(index_of[label.text]),), label.origin)
        for name, label in labels.by_item.items()
    }
    return replace(labels, by_item=by_item, folders=[])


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
