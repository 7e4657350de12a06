"""From YOLO-style outputs to objects, selecting among them, and matching two lists of them."""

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
    """The objects in one image. After `select`, the best comes first."""

    corners: Array  # [boxes, 4]: left, top, right, bottom
    scores: Array
    classes: Array

    def __len__(self) -> int:
        return len(self.scores)

    def take(self, indices: Array | list[int]) -> "Boxes":
        return Boxes(self.corners[indices], self.scores[indices], self.classes[indices])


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
    return [select(boxes, LEAST_SCORE, form != "final") for boxes in candidates(output, form)]


def candidates(output: Array, form: Form) -> list[Boxes]:
    """Return every box of each image, whatever its score, in the output's order."""
    found = []
    for image in output if output.ndim == 3 else output[None]:
        rows = (image.T if form == "v8" else image).astype(np.float32)
        if form == "final":
            found.append(Boxes(rows[:, :4], rows[:, 4], np.rint(np.nan_to_num(rows[:, 5]))))
        else:
            by_class = rows[:, 4:] if form == "v8" else rows[:, 5:] * rows[:, 4:5]
            found.append(best_classes(corners_of(rows[:, :4]), by_class))
    return found


def corners_of(centres_and_sizes: Array) -> Array:
    centres, sizes = centres_and_sizes[:, :2], centres_and_sizes[:, 2:]
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def best_classes(corners: Array, by_class: Array) -> Boxes:
    return Boxes(corners, by_class.max(axis=1), by_class.argmax(axis=1))


def select(boxes: Boxes, least_score: float, suppress: bool) -> Boxes:
    """Keep the boxes that score enough. `suppress` adds non-maximum suppression in each class."""
    is_live = (boxes.scores > least_score) & np.isfinite(boxes.corners).all(axis=1)
    waiting = np.flatnonzero(is_live)[np.argsort(-boxes.scores[is_live], kind="stable")]
    corners, classes = boxes.corners, boxes.classes.astype(int)
    kept: list[int] = [] if suppress else waiting[:_MOST_BOXES].tolist()
    while suppress and len(waiting) and len(kept) < _MOST_BOXES:
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        covered = _iou(corners[best], corners[waiting]) > _SUPPRESSION_IOU
        waiting = waiting[~(covered & (classes[waiting] == classes[best]))]
    return Boxes(corners, boxes.scores, classes).take(kept)


def match_overlaps(wanted: Boxes, found: Boxes) -> Array:
    """Return each wanted box's IoU with the best free box of its class, or 0 if none matches."""
    free, result = np.ones(len(found), bool), np.zeros(len(wanted))
    for index, (corners, kind) in enumerate(zip(wanted.corners, wanted.classes, strict=True)):
        overlaps = _iou(corners, found.corners) * (free & (found.classes == kind))
        if overlaps.max(initial=0) >= _MATCH_IOU:
            free[overlaps.argmax()], result[index] = False, overlaps.max()
    return result


def _iou(box: Array, others: Array) -> Array:
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = np.prod(np.maximum(sides, 0), axis=1)
    union = np.prod(box[2:] - box[:2]) + np.prod(others[:, 2:] - others[:, :2], axis=1) - shared
    return np.asarray(shared / np.maximum(union, 1e-12))
