"""COCO's mean average precision of boxes, for objects of all sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantline.errors import QuantlineError
from quantline.metrics.boxes import Boxes
from quantline.metrics.figures import Figure
from quantline.metrics.intervals import Interval
from quantline.signature import Array

# Spelled as linspace, because its last bits decide an IoU or a recall that lies on a step.
_IOUS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_MOST_DETECTIONS = 100  # of one class in one image
_RESAMPLES = 200  # gives a standard error to within 5%
_BLOCK = 2**20  # detections × resamples in memory at once
_NAMES = ("mAP 50-95 (%)", "mAP 50 (%)")


@dataclass(frozen=True, slots=True)
class Matches:
    """One image's detections, judged. Bit t of `hits` and `ignored` is for the t-th IoU."""

    scores: Array
    classes: Array
    hits: Array
    ignored: Array  # neither right nor wrong
    true_classes: Array  # one for each object that is no crowd


def match_image(boxes: Boxes, corners: Array, classes: Array, crowd: Array) -> Matches:
    """Judge the detections against the true objects, whose corners are in the same unit."""
    kept = _best_of_each_class(boxes)
    found, found_classes = boxes.corners[kept].astype(float).reshape(-1, 4), boxes.classes[kept]
    classes, crowd = np.asarray(classes, np.int32), np.asarray(crowd, bool)
    overlaps = _overlaps(found, np.asarray(corners, float).reshape(-1, 4), crowd)
    overlaps *= found_classes[:, None] == classes

    # The surest detection picks first. It takes the closest free object, and the last of equals.
    objects = overlaps[:, ~crowd][:, ::-1]
    free = np.ones((len(_IOUS), objects.shape[1]), bool)
    hits = np.zeros((len(found), len(_IOUS)), bool)
    for row in np.flatnonzero(objects.max(axis=1, initial=0) >= _IOUS[0]):
        offered = objects[row] * free
        hits[row] = offered.max(axis=1) >= _IOUS
        free[hits[row], offered.argmax(axis=1)[hits[row]]] = False

    # A crowd excuses any number of detections. A negative area is outside COCO's range "all".
    excused = overlaps[:, crowd].max(axis=1, initial=0)[:, None] >= _IOUS
    ignored = ~hits & (excused | (_areas(found) < 0)[:, None])
    bits = 1 << np.arange(len(_IOUS))
    return Matches(
        scores=boxes.scores[kept],
        classes=found_classes.astype(np.int32),
        hits=(hits @ bits).astype(np.uint16),
        ignored=(ignored @ bits).astype(np.uint16),
        true_classes=classes[~crowd],
    )


def _best_of_each_class(boxes: Boxes) -> Array:
    order = np.lexsort((-boxes.scores.astype(float), boxes.classes))
    classes = boxes.classes[order]
    ranks = np.arange(len(order)) - np.searchsorted(classes, classes)
    return np.asarray(order[ranks < _MOST_DETECTIONS])


def _areas(corners: Array) -> Array:
    return np.asarray((corners[:, 2] - corners[:, 0]) * (corners[:, 3] - corners[:, 1]))


def _overlaps(found: Array, true: Array, crowd: Array) -> Array:
    """Return [found, true] IoUs; for a crowd, the share of the detection that lies in it."""
    starts = np.maximum(found[:, None, :2], true[:, :2])
    shared = np.maximum(np.minimum(found[:, None, 2:], true[:, 2:]) - starts, 0).prod(axis=2)
    own = _areas(found)[:, None]
    whole = np.where(crowd, own, own + _areas(true) - shared)
    return np.asarray(np.divide(shared, whole, out=np.zeros_like(shared), where=shared > 0))


def mean_average_precision(images: Sequence[Matches]) -> tuple[float, float]:
    """Return mAP 50-95 and mAP 50, as shares.

    Of equal scores, the earlier image's counts first. pycocotools orders images by their ids.
    """
    strict, loose = _weighted_means(images, np.ones((1, len(images)), np.int32))[0]
    return float(strict), float(loose)


def map_figures(expected: Sequence[Matches], actual: Sequence[Matches]) -> list[Figure]:
    """Compare the float model's matches with the quantized model's, on the same images."""
    count, random = len(actual), np.random.default_rng(0)
    weights = np.ones((1 + _RESAMPLES, count), np.int32)  # row 0 is the images as they are
    for row in weights[1:] if count else ():
        row[:] = np.bincount(random.integers(count, size=count), minlength=count)
    before, after = (100 * _weighted_means(images, weights).T for images in (expected, actual))
    return [
        Figure(
            name=name,
            float_value=reference[0],
            value=values[0],
            interval=_interval(values, count, least=0),
            drop=reference[0] - values[0],
            drop_interval=_interval(reference - values, count, least=-100),
        )
        for name, reference, values in zip(_NAMES, before, after, strict=True)
    ]


def _interval(values: Array, images: int, least: float) -> Interval:
    """Return the first value ± t · the others' standard deviation.

    Percentiles could miss the value itself, since repeating images biases AP upwards.
    """
    from scipy.special import stdtrit  # slow to import

    if images < 2:
        return least, 100
    spread = float(stdtrit(images - 1, 0.975) * np.nanstd(values[1:], ddof=1))
    return max(least, values[0] - spread), min(100, values[0] + spread)


def _weighted_means(images: Sequence[Matches], weights: Array) -> Array:
    """Return both mAPs for each row of `weights`, which says how often each image counts."""
    if not any(len(image.true_classes) for image in images):
        raise QuantlineError(
            f"The labels give no object in the {len(images)} image(s), so mAP is undefined. "
            "Add images that show labelled objects."
        )
    scores, classes, hits, ignored, true_classes = (
        np.concatenate([getattr(image, name) for image in images])
        for name in ("scores", "classes", "hits", "ignored", "true_classes")
    )
    owners = np.repeat(np.arange(len(images)), [len(image.scores) for image in images])
    true_owners = np.repeat(np.arange(len(images)), [len(image.true_classes) for image in images])
    sums, present = np.zeros((len(weights), len(_IOUS))), np.zeros(len(weights))
    for index in np.unique(true_classes):
        objects = weights[:, true_owners[true_classes == index]].sum(axis=1)
        present += objects > 0  # a class without objects is left out of the mean
        ranked = np.flatnonzero(classes == index)
        ranked = ranked[np.argsort(-scores[ranked].astype(float), kind="stable")]
        ranked = ranked[: np.flatnonzero(hits[ranked]).max(initial=-1) + 1]  # the rest add nothing
        marks = list(zip(_set_bits(hits[ranked]), _set_bits(ignored[ranked]), strict=True))
        columns, step = owners[ranked], max(1, _BLOCK // max(1, len(ranked)))
        for rows in (slice(start, start + step) for start in range(0, len(weights), step)):
            counts = weights[rows].take(columns, axis=1)
            sums[rows] += _average_precisions(counts, marks, objects[rows])
    by_iou = sums / np.where(present, present, np.nan)[:, None]
    return np.stack([by_iou.mean(axis=1), by_iou[:, 0]], axis=1)


def _set_bits(flags: Array) -> list[Array]:
    return [np.flatnonzero(flags & (1 << bit)) for bit in range(len(_IOUS))]


def _average_precisions(counts: Array, marks: list[tuple[Array, Array]], objects: Array) -> Array:
    """Return one class's AP as [rows, IoUs], if detection d counts `counts[row, d]` times.

    `marks` lists, for each IoU, which detections are hits and which are ignored.
    """
    # The fewest hits h with h / objects ≥ recall, as floating point decides it.
    total = np.maximum(objects, 1)[:, None]
    needed = np.rint(_RECALLS * total).astype(int)
    needed += needed / total < _RECALLS
    rows = np.arange(len(counts))[:, None]
    apart = rows * (total.max() + 1)  # lifts each row above the last, so one search serves all
    seen = counts.cumsum(axis=1, dtype=np.int32)
    result = np.zeros((len(counts), len(_IOUS)))
    for bit, (at, skipped) in enumerate(marks):
        # Precision peaks only at hits, so the curve is needed nowhere else.
        right, judged = counts.take(at, axis=1).cumsum(axis=1), seen.take(at, axis=1)
        if len(skipped):
            excused = np.zeros((len(counts), len(skipped) + 1), np.int32)
            counts.take(skipped, axis=1).cumsum(axis=1, out=excused[:, 1:])
            judged -= excused.take(np.searchsorted(skipped, at), axis=1)
        best = np.zeros((len(counts), len(at) + 1))  # the last is for a recall never reached
        best[:, :-1] = right / np.maximum(judged, 1)
        best = np.maximum.accumulate(best[:, ::-1], axis=1)[:, ::-1]  # at this recall or above
        first = np.searchsorted((right + apart).ravel(), needed + apart) - rows * len(at)
        result[:, bit] = best[rows, first].mean(axis=1)
    return result
