"""The ways in which a detector's outputs hold its boxes, and how to tell which one it is."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from quantline.metrics.amplification import sigmoid
from quantline.metrics.boxes import (
    LEAST_SCORE,
    Boxes,
    Form,
    best_classes,
    candidates,
    corners_of,
    form_of,
    looks_like_boxes,
)
from quantline.metrics.output_kinds import are_shares, is_named_as_scores, softmax, sums_to_one
from quantline.signature import Array, Outputs

_QUERY_SCORE = 0.5  # from which a query's class beats "no object" and all others together
_MOST_QUERIES = 1000  # a set predictor has fewer boxes than this, and a dense head has more
_COUNT_NAME = re.compile(r"num|count", re.IGNORECASE)


class Layout(ABC):
    names: Sequence[str]  # the outputs that it reads
    description: str
    least_score = LEAST_SCORE
    suppresses = True  # whether its boxes still need non-maximum suppression
    is_listed = False  # whether they are selected already, so that their order means nothing
    is_plain = True  # whether other outputs would hardly look like this by chance
    class_count: int | None = None
    in_shares = False  # of the input's sides, and not in its pixels

    @abstractmethod
    def candidates(self, outputs: Outputs) -> list[Boxes]:
        """Return every box of each image, whatever its score."""

    def cleared(self, outputs: Outputs, boxes: Array, scores: Array) -> Outputs:
        """Zero the boxes and the scores outside these masks, which are [images, boxes]."""
        return outputs


class Joined(Layout):
    """One output with a row or a column for each box, as YOLO has."""

    def __init__(self, name: str, form: Form, examples: Sequence[Outputs]) -> None:
        self.names, self._form, example = [name], form, examples[0][name]
        self.suppresses, self.is_listed = form != "final", form == "final"
        self.description = f"{name} holds boxes and their scores"
        self.class_count = {"v8": example.shape[-2] - 4, "v5": example.shape[-1] - 5}.get(form)
        self.in_shares = _are_small(self.candidates(outputs) for outputs in examples)

    def candidates(self, outputs: Outputs) -> list[Boxes]:
        return candidates(outputs[self.names[0]], self._form)

    def cleared(self, outputs: Outputs, boxes: Array, scores: Array) -> Outputs:
        output = outputs[self.names[0]].copy()
        rows = output if output.ndim == 3 else output[None]
        rows = rows.transpose(0, 2, 1) if self._form == "v8" else rows
        rows[~boxes, :4], rows[~scores, 4:] = 0, 0
        return outputs | {self.names[0]: output}


@dataclass
class Separate(Layout):
    """Boxes in one output, and their scores in another, as DETR, SSD and torchvision have."""

    boxes: str
    scores: str  # may be the same output, as its fifth column
    classes: str | None  # if there is one score for each box
    activation: Literal["none", "sigmoid", "softmax"] = "none"
    background: int | None = None  # the class that means no object
    classes_first: bool = False  # [classes, boxes]
    has_centres: bool = False  # and sizes, in place of corners

    def __post_init__(self) -> None:
        self.names = list(dict.fromkeys(filter(None, (self.boxes, self.scores, self.classes))))
        self.description = f"{self.boxes} holds boxes, and {self.scores} their scores"

    def candidates(self, outputs: Outputs) -> list[Boxes]:
        rows = _box_rows(outputs[self.boxes])
        scores, found = self.raw_scores(outputs), []
        if self.activation != "none":
            scores = (softmax if self.activation == "softmax" else sigmoid)(scores)
        if self.background is not None:
            scores = scores * (np.arange(scores.shape[2]) != self.background)
        for image, row in enumerate(rows):
            corners = corners_of(row[:, :4]) if self.has_centres else row[:, :4]
            if "detection_boxes" in self.boxes:  # TensorFlow's, with y before x
                corners = corners[:, [1, 0, 3, 2]]
            found.append(best_classes(corners, scores[image]))
            if self.classes:
                classes = outputs[self.classes].reshape(len(rows), -1)[image]
                found[-1] = Boxes(corners, found[-1].scores, np.rint(classes))
        return found

    def raw_scores(self, outputs: Outputs) -> Array:
        """Return them as [images, boxes, classes]."""
        rows, scores = _box_rows(outputs[self.boxes]), outputs[self.scores]
        if self.scores == self.boxes:
            return rows[..., 4:]
        scores = scores.swapaxes(-1, -2) if self.classes_first else scores
        return scores.reshape(*rows.shape[:2], -1 if scores.size else 1)

    def cleared(self, outputs: Outputs, boxes: Array, scores: Array) -> Outputs:
        result = {name: outputs[name].copy() for name in (self.boxes, self.scores)}
        _box_rows(result[self.boxes])[~boxes, :4] = 0
        by_box = result[self.scores]
        by_box = by_box.swapaxes(-1, -2) if self.classes_first else by_box
        by_box[~scores.reshape(by_box.shape[:-1])] = 0
        return outputs | result


def find_layout(examples: Sequence[Outputs], is_named: bool) -> Layout | None:
    """Find the boxes in the float model's outputs. Unless `is_named`, they must be plain."""
    first = {n: o for n, o in examples[0].items() if isinstance(o, np.ndarray)}
    for name, output in first.items():
        if (form := form_of(output)) and looks_like_boxes(output):
            widths = {outputs[name].shape[-2 if form == "v8" else -1] for outputs in examples}
            if len(widths) == 1:
                return Joined(name, form, examples)
    if separate := _separate(examples):
        return separate
    forms = ((name, form_of(output)) for name, output in first.items() if is_named)
    return next((Joined(name, form, examples) for name, form in forms if form), None)


def _separate(examples: Sequence[Outputs]) -> Separate | None:
    fullest = max(examples, key=lambda outputs: sum(map(np.size, outputs.values())))
    arrays = {
        name: output
        for name, output in fullest.items()
        if isinstance(output, np.ndarray) and output.ndim and not _COUNT_NAME.search(name)
    }
    holders = [n for n, o in arrays.items() if o.ndim > 1 and o.shape[-1] in (4, 5)]
    holders = [name for name in holders if len({o[name].shape[-1] for o in examples}) == 1]
    holders = [name for name in holders if "box" in name.lower() or not is_named_as_scores(name)]
    for boxes in sorted(holders, key=lambda name: "box" not in name.lower()):
        if arrays[boxes].dtype.kind != "f" or arrays[boxes].shape[2:-1] not in ((), (1,)):
            continue
        rows = _box_rows(arrays[boxes])
        count, others = rows.shape[1], {n: o for n, o in arrays.items() if n != boxes}
        single = [n for n, o in others.items() if o.size == len(rows) * count and o.ndim < 3]
        whole = [n for n in single if np.array_equal(others[n], np.rint(others[n]))]
        whole.sort(key=lambda name: (others[name].dtype.kind == "f", "score" in name.lower()))
        tables = [n for n, o in others.items() if o.ndim in (2, 3) and count in o.shape[-2:]]
        tables = [n for n in tables if others[n].dtype.kind == "f" and n not in whole[:1]]
        scores = [boxes] * (rows.shape[2] == 5) + [n for n in single if n not in whole[:1]] + tables
        if not scores or (count < 2 and not whole):
            continue
        is_table = scores[0] != boxes and scores[0] not in single
        layout = Separate(boxes, scores[0], None if is_table else next(iter(whole), None))
        layout.classes_first = is_table and arrays[scores[0]].shape[-2] != count
        if _complete(layout, examples, is_table):
            return layout
    return None


def _complete(layout: Separate, examples: Sequence[Outputs], is_table: bool) -> bool:
    """Work out what the numbers mean, and tell whether they can be boxes and scores at all."""
    counts = [_box_rows(outputs[layout.boxes])[..., 0].size for outputs in examples]
    if any(o[layout.scores].size % (n or 1) for o, n in zip(examples, counts, strict=True)):
        return False  # the sizes fitted on one example by chance
    for outputs, count in zip(examples, counts, strict=True) if is_table else ():
        table = outputs[layout.scores]
        if table.size != count * table.shape[-2 if layout.classes_first else -1]:
            return False
    all_rows = [r for outputs in examples for r in _box_rows(outputs[layout.boxes])]
    all_scores = [s for outputs in examples for s in layout.raw_scores(outputs)]
    if len({s.shape[1:] for s in all_scores}) > 1:
        return False
    rows, scores = np.concatenate(all_rows), np.concatenate(all_scores)
    if not is_table:  # a list of fixed length is filled up with anything
        rows, scores = rows[scores[:, 0] > 0], scores[scores[:, 0] > 0]
    # A head may cross the corners of a few boxes that hold nothing.
    layout.has_centres = int(np.sum(rows[:, 2:4] < rows[:, :2])) > 0.04 * len(rows)
    if (layout.has_centres and (rows[:, 2:4] < 0).any()) or not (is_table or are_shares(scores)):
        return False  # offsets from anchors, or no boxes
    layout.in_shares = bool(np.abs(rows[:, :4]).max(initial=0) <= 2)
    layout.is_listed, layout.suppresses = not is_table, is_table
    if not is_table:
        return True
    layout.class_count = classes = scores.shape[1]
    ends = [end for end in (0, classes - 1) if np.mean(scores.argmax(axis=1) == end) > 0.5]
    if not are_shares(scores):
        # Under a sigmoid, a box that holds nothing has no positive logit.
        layout.activation = "softmax" if ends and np.median(scores[:, ends[0]]) > 0 else "sigmoid"
        # Any table of numbers could be logits, so a name or the boxes' range must speak for it.
        is_named = "box" in layout.boxes.lower() or is_named_as_scores(layout.scores)
        layout.is_plain = is_named or are_shares(rows[:, :4]) or not layout.has_centres
    if classes > 1 and ends and (layout.activation == "softmax" or sums_to_one(scores, 1)):
        layout.background = ends[0]
        layout.class_count -= ends[0] > 0
    count = _box_rows(examples[0][layout.boxes]).shape[1]
    if layout.has_centres and layout.in_shares and count <= _MOST_QUERIES:
        layout.suppresses = False
        layout.least_score = LEAST_SCORE if layout.background is None else _QUERY_SCORE
    return True


def _box_rows(output: Array) -> Array:
    """View [boxes, 4], [images, boxes, 4] or [images, boxes, 1, 4] as the second."""
    return output[None] if output.ndim == 2 else output[:, :, 0] if output.ndim == 4 else output


def _are_small(found: Iterable[Sequence[Boxes]]) -> bool:
    return all(np.abs(boxes.corners).max(initial=0) <= 2 for images in found for boxes in images)
