"""From the detector's output to a list of objects, and matching two such lists."""

from dataclasses import dataclass

import numpy as np

LEAST_SCORE = 0.25
SUPPRESSION_IOU = 0.45
MATCH_IOU = 0.5
MOST_DETECTIONS = 100


@dataclass(frozen=True)
class Detections:
    boxes: np.ndarray  # [objects, 4]: left, top, right, bottom
    classes: np.ndarray  # [objects]


def detect(output: np.ndarray) -> Detections:
    """Greedy non-maximum suppression within each class, on [4 + classes, anchors]."""
    centres, sizes, class_scores = output[:2].T, output[2:4].T, output[4:]
    boxes = np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)
    classes, scores = class_scores.argmax(axis=0), class_scores.max(axis=0)
    waiting = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > LEAST_SCORE)]
    kept: list[int] = []
    while len(waiting) and len(kept) < MOST_DETECTIONS:
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        overlapping = _iou(boxes[best], boxes[waiting]) > SUPPRESSION_IOU
        waiting = waiting[~(overlapping & (classes[waiting] == classes[best]))]
    return Detections(boxes[kept], classes[kept])


def share_found(wanted: list[Detections], found: list[Detections]) -> float:
    """The share of wanted objects that have a found one of their own, alike in class and place."""
    matched = sum(map(_count_matches, wanted, found))
    return matched / max(1, sum(len(scene.classes) for scene in wanted))


def _count_matches(wanted: Detections, found: Detections) -> int:
    free = np.ones(len(found.classes), bool)
    for box, wanted_class in zip(wanted.boxes, wanted.classes, strict=True):
        overlap = _iou(box, found.boxes) * (free & (found.classes == wanted_class))
        if overlap.max(initial=0) >= MATCH_IOU:
            free[overlap.argmax()] = False
    return int(np.count_nonzero(~free))


def _iou(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(min=0).prod(axis=1)
    areas = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=1)
    return shared / np.maximum(areas - shared, 1e-9)
