"""Choosing how to score a sample: by its label, by the user's function, or by agreement."""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from quantline.config.plugins import is_reference, load_object
from quantline.config.schema import Config
from quantline.data.dataset import Item, Outputs
from quantline.data.labels import Label, Labels
from quantline.errors import QuantlineError
from quantline.metrics.boxes import form_of
from quantline.metrics.figures import Score
from quantline.metrics.output_kinds import Kind, answer, class_scores, kind_of
from quantline.metrics.outputs import is_numeric, judged_outputs
from quantline.metrics.tasks.agreement import agreement, is_among_top, top_class_agreement
from quantline.report.schema import Figure
from quantline.signature import shape_text


class Metric:
    """`kinds` holds the outputs that it reads; the first gives a sample's answer."""

    kinds: dict[str, Kind]
    notes: Sequence[str] = ()

    def scores(self, item: Item, expected: Outputs, actual: Outputs) -> Iterator[Score]:
        raise NotImplementedError

    def label(self, item: Item) -> str | None:
        return None

    def doubts(self, figures: Sequence[Figure]) -> list[str]:
        return []

    def answers(self, expected: Outputs, actual: Outputs) -> tuple[str, str]:
        name, kind = next(iter(self.kinds.items()))
        reference = expected[name]
        return answer(kind, reference, reference), answer(kind, actual[name], reference)


class Agreement(Metric):
    def __init__(self, kinds: dict[str, Kind], top: int = 1, notes: Sequence[str] = ()) -> None:
        self.kinds, self.notes, self._top = kinds, notes, top

    def scores(self, item: Item, expected: Outputs, actual: Outputs) -> Iterator[Score]:
        for name, kind in self.kinds.items():
            if self._top > 1:
                yield from top_class_agreement(expected[name], actual[name], self._top)
            for score in agreement(kind, expected[name], actual[name]):
                yield replace(score, name=f"{name}: {score.name}") if len(expected) > 1 else score


class Accuracy(Metric):
    def __init__(self, output: str, classes: int, labels: Labels, top: int) -> None:
        self.kinds, self._output, self._classes = {output: "classes"}, output, classes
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
        top1 = next(f.float_value or 0.0 for f in figures if f.name.startswith("top-1"))
        chance = 100 / self._classes
        if top1 > chance + 0.1 * (100 - chance):
            return []
        return [
            f"The float model has {top1:.1f}% top-1, near chance ({chance:.2g}%), so the drop says "
            "little. Check that the labels count from 0 in the model's order, and the "
            "transformers, colour order, mean_value and scale_value."
        ]


class OwnMetric(Metric):
    def __init__(self, config: Config, kinds: dict[str, Kind], labels: Labels) -> None:
        self.kinds, self._labels = kinds, labels.by_item
        self._reference = config.evaluation_parameters.metric or ""
        self._limit = config.quantization_parameters.max_accuracy_drop
        self._needs_label = config.evaluation_parameters.labels is not None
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
        if not figures or self._limit is None or not 0 < (figures[0].float_value or 0) <= 1:
            return []
        return [
            f"max_accuracy_drop is {self._limit:g} in the unit of {self._reference}, whose whole "
            "value is less. Return True or False, or 0 to 100, to count in percentage points."
        ] * (self._limit >= (figures[0].float_value or 0))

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


def choose_metric(config: Config, labels: Labels, outputs: Outputs) -> Metric:
    """`outputs` are the float model's, on one sample."""
    settings = config.evaluation_parameters
    kinds = {name: kind_of(name, outputs[name]) for name in judged_outputs(outputs)}
    shapes = "; ".join(f"{name} is {shape_text(outputs[name].shape)}" for name in kinds)
    if settings.metric and is_reference(settings.metric):
        return OwnMetric(config, kinds, labels)
    boxes = [name for name, kind in kinds.items() if kind == "boxes"]
    if settings.metric == "detections" or (boxes and not (settings.metric or settings.labels)):
        boxes = boxes or [name for name in kinds if form_of(outputs[name])]
        if not boxes:
            raise QuantlineError(
                f"detections needs an output of [N, 5 + classes] or [4 + classes, N] with scores "
                f"in 0–1, or of [N, 6], but {shapes}. Use your own metric, as module:function."
            )
        return Agreement({boxes[0]: "boxes"})

    top = 5 if settings.metric == "top5" else 1
    is_asked = bool(settings.metric or settings.labels)
    counts = {
        name: scores.shape[1]
        for name in sorted(kinds, key=lambda name: kinds[name] != "classes")
        if (is_asked or kinds[name] == "classes")
        and (scores := class_scores(outputs[name])) is not None
    }
    if not counts:
        if is_asked:
            raise QuantlineError(
                f"top-1 and top-5 need an output of [batch, classes], but {shapes}. Remove labels "
                "and metric to compare with the float model, or give your own module:function."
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
        notes.append(
            f"There are no labels, so {settings.metric} is agreement with the float model."
        )
    return Agreement({output: "classes"} if is_asked else kinds, top, notes)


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


def _argument(label: Label | None) -> int | str | None:
    if label is None:
        return None
    indices = label.indices
    return indices[0] if indices and len(indices) == 1 else label.text
