"""From YOLO-style outputs to objects, and matching two lists of them."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from quantline.signature import Array

LEAST_SCORE = 0.25
_SUPPRESSION_IOU = 0.45
_MATCH_IOU = 0.5
_MOST_BOXES = 300

Form = Literal["v5", "v8", "final"]


@dataclass(frozen=True)
class Boxes:
    """The objects found in one image, the best first."""

    corners: Array  # [boxes, 4]: left, top, right, bottom
    scores: Array
    classes: Array

    def __len__(self) -> int:
        return len(self.scores)


def form_of(output: Array) -> Form | None:
    """Guess the layout of one image or a batch: v5 [N, 5 + C], v8 [4 + C, N] or final [N, 6]."""
    if output.ndim not in (2, 3) or output.dtype.kind != "f":
        return None
    rows, columns = output.shape[-2:]
    if columns == 6:
        found = output[output[..., 4] > 0]
        has_classes = np.array_equal(found[:, 5], np.rint(found[:, 5]))
        if has_classes and (found[:, 2:4] >= found[:, :2]).all():
            return "final"
    if min(rows, columns) < 5 or max(rows, columns) < 6:
        return None
    form: Form = "v8" if rows < columns else "v5"
    scores = output[..., 4:, :] if form == "v8" else output[..., 4:]
    are_scores = bool(((scores >= 0) & (scores <= 1.001)).all())
    return form if are_scores and (form == "v8" or columns > 5) else None


def looks_like_boxes(output: Array) -> bool:
    """Guess whether the output holds boxes. Unlike `form_of`, this wants pixel coordinates."""
    form = form_of(output)
    if form is None or (form != "final" and output.ndim != 3):
        return False
    coordinates = output[..., :4, :] if form == "v8" else output[..., :4]
    return not coordinates.any() or bool(coordinates.max() > 2)


def detect(output: Array, form: Form) -> list[Boxes]:
    """Return the objects in each image of the batch."""
    return [_detect(image, form) for image in (output if output.ndim == 3 else output[None])]


def _detect(output: Array, form: Form) -> Boxes:
    rows = (output.T if form == "v8" else output).astype(np.float32)
    rows = rows[np.isfinite(rows).all(axis=1)]
    if form == "final":
        corners, scores, classes = rows[:, :4], rows[:, 4], np.rint(rows[:, 5]).astype(int)
    else:
        by_class = rows[:, 4:] if form == "v8" else rows[:, 5:] * rows[:, 4:5]
        scores, classes = by_class.max(axis=1), by_class.argmax(axis=1)
        corners = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
    waiting = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > LEAST_SCORE)]
    kept: list[int] = []
    while len(waiting) and len(kept) < _MOST_BOXES:
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        if form != "final":
            covered = _iou(corners[best], corners[waiting]) > _SUPPRESSION_IOU
            waiting = waiting[~(covered & (classes[waiting] == classes[best]))]
    return Boxes(corners[kept], scores[kept], classes[kept])


def count_matches(wanted: Boxes, found: Boxes) -> int:
    """Count the wanted boxes that are found, each by the best free box of its class."""
    free = np.ones(len(found), bool)
    for corners, wanted_class in zip(wanted.corners, wanted.classes, strict=True):
        overlaps = _iou(corners, found.corners) * (free & (found.classes == wanted_class))
        if overlaps.max(initial=0) >= _MATCH_IOU:
            free[overlaps.argmax()] = False
    return int(np.count_nonzero(~free))


def _iou(box: Array, others: Array) -> Array:
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = np.prod(np.maximum(sides, 0), axis=1)
    union = np.prod(box[2:] - box[:2]) + np.prod(others[:, 2:] - others[:, :2], axis=1) - shared
    return np.asarray(shared / np.maximum(union, 1e-12))
