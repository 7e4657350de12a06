"""For an output of no known task: how close the quantized model's is to the float model's."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from quantline.data.samples import Item
from quantline.metrics.figures import Score
from quantline.metrics.output_kinds import Kind, are_shares, channel_axis, class_scores, top_classes
from quantline.metrics.signal import Energy, aligned
from quantline.metrics.tasks.base import TaskMetric
from quantline.signature import Array, Outputs

SAME_CLASS, MEAN_COSINE, MASK_IOU = "same top class", "mean cosine", "mask IoU"
SAME_PIXEL, SAME_POSITION = f"{SAME_CLASS} per pixel", f"{SAME_CLASS} per position"


class Agreement(TaskMetric):
    """Gives each output the measure that suits its kind."""

    needs_two_models = True

    def scores(self, item: Item, expected: Outputs, actual: Outputs) -> Iterator[Score]:
        for name, kind in self.kinds.items():
            for score in agreement(kind, expected[name], actual[name]):
                yield replace(score, name=f"{name}: {score.name}") if len(expected) > 1 else score


def agreement(kind: Kind, expected: Array, actual: Array) -> Iterator[Score]:
    expected, actual = aligned(expected, actual)
    if not expected.size:
        return
    if kind == "classes":
        yield from top_class_agreement(expected, actual, 1)
    elif kind == "labels":  # aligned has made each 1 where they agree
        yield Score("same values", "share", actual.size, float(actual.sum()))
    elif kind in ("pixels", "tokens"):
        axis, name = (
            (channel_axis(expected), SAME_PIXEL) if kind == "pixels" else (-1, SAME_POSITION)
        )
        same = best_class(expected, axis) == best_class(actual, axis)
        yield Score(name, "share", same.size, int(same.sum()))
    elif kind == "mask":
        threshold = 0.5 if are_shares(expected) else 0.0
        wanted, found = expected > threshold, actual > threshold
        yield Score(MASK_IOU, "share", int(np.sum(wanted | found)), int(np.sum(wanted & found)))
    elif kind == "vectors":
        yield Score(MEAN_COSINE, "likeness", 1, mean_cosine(expected, actual))
    else:
        relative_error = 10 ** (-Energy.between(expected, actual).sqnr_db / 20)
        yield Score("1 - relative error", "likeness", 1, max(0.0, 1 - relative_error))


def best_class(scores: Array, axis: int) -> Array:
    """Return the index of the highest score along the axis, or −1 where one is not a number."""
    best = scores.argmax(axis, keepdims=True)  # which is the first NaN, if there is one
    return np.where(np.isnan(np.take_along_axis(scores, best, axis)), -1, best).squeeze(axis)


def top_class_name(count: int) -> str:
    return SAME_CLASS if count == 1 else f"float's top class in the top {count}"


def top_class_agreement(expected: Array, actual: Array, count: int) -> Iterator[Score]:
    wanted, found = class_scores(expected), class_scores(actual)
    if wanted is not None and found is not None:
        for best, scores in zip(top_classes(wanted, 1)[:, 0], found, strict=False):
            yield Score(top_class_name(count), "share", 1, is_among_top(int(best), scores, count))


def is_among_top(index: int, scores: Array, count: int) -> bool:
    return index in top_classes(scores, count) and not math.isnan(scores[index])


def mean_cosine(expected: Array, actual: Array) -> float:
    """Average the cosines of the vectors along the last axis that is longer than 1."""
    width = next((size for size in reversed(expected.shape) if size > 1), 1)
    wanted, found = expected.reshape(-1, width), actual.reshape(-1, width)
    with np.errstate(all="ignore"):
        norms = np.linalg.norm(wanted, axis=1) * np.linalg.norm(found, axis=1)
        cosines = np.clip(np.sum(wanted * found, axis=1) / norms, -1, 1)
    return float(np.where(np.isfinite(cosines), cosines, (wanted == found).all(axis=1)).mean())
