"""Without labels: how far the quantized model's answer is the float model's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from quantline.data.samples import Item
from quantline.metrics.boxes import LEAST_SCORE, count_matches, detect, form_of
from quantline.metrics.figures import Score
from quantline.metrics.output_kinds import Kind, are_shares, channel_axis, class_scores, top_classes
from quantline.metrics.signal import Energy, aligned
from quantline.metrics.tasks.base import TaskMetric
from quantline.signature import Array, Outputs


class Agreement(TaskMetric):
    """Counts the float model's decisions that the quantized one shares, for any kind of output."""

    needs_two_models = True

    def __init__(self, kinds: dict[str, Kind], top: int = 1, notes: Sequence[str] = ()) -> None:
        super().__init__(kinds, notes)
        self._top = top
        if "boxes" in kinds.values():
            self.sought = f"a box scoring over {LEAST_SCORE}"

    def scores(self, item: Item, expected: Outputs, actual: Outputs) -> Iterator[Score]:
        for name, kind in self.kinds.items():
            if self._top > 1:
                yield from top_class_agreement(expected[name], actual[name], self._top)
            for score in agreement(kind, expected[name], actual[name]):
                yield replace(score, name=f"{name}: {score.name}") if len(expected) > 1 else score


def agreement(kind: Kind, expected: Array, actual: Array) -> Iterator[Score]:
    if kind == "boxes":
        yield from _boxes(expected, actual)
        return
    expected, actual = aligned(expected, actual)
    if not expected.size:
        return
    if kind == "classes":
        yield from top_class_agreement(expected, actual, 1)
    elif kind == "labels":  # aligned has made each 1 where they agree
        yield Score("same values", "share", actual.size, float(actual.sum()))
    elif kind in ("pixels", "tokens"):
        axis, place = (channel_axis(expected), "pixel") if kind == "pixels" else (-1, "position")
        same = (expected.argmax(axis) == actual.argmax(axis)) & np.isfinite(actual).all(axis)
        yield Score(f"same top class per {place}", "share", same.size, int(same.sum()))
    elif kind == "mask":
        threshold = 0.5 if are_shares(expected) else 0.0
        wanted, found = expected > threshold, actual > threshold
        yield Score("mask IoU", "share", int(np.sum(wanted | found)), int(np.sum(wanted & found)))
    elif kind == "vectors":
        yield Score("mean cosine", "likeness", 1, _mean_cosine(expected, actual))
    else:
        relative_error = 10 ** (-Energy.between(expected, actual).sqnr_db / 20)
        yield Score("1 - relative error", "likeness", 1, max(0.0, 1 - relative_error))


def top_class_agreement(expected: Array, actual: Array, count: int) -> Iterator[Score]:
    name = "same top class" if count == 1 else f"float's top class in the top {count}"
    wanted, found = class_scores(expected), class_scores(actual)
    if wanted is not None and found is not None:
        for best, scores in zip(top_classes(wanted, 1)[:, 0], found, strict=False):
            yield Score(name, "share", 1, is_among_top(int(best), scores, count))


def is_among_top(index: int, scores: Array, count: int) -> bool:
    return index in top_classes(scores, count) and not math.isnan(scores[index])


def _boxes(expected: Array, actual: Array) -> Iterator[Score]:
    if (form := form_of(expected)) is None:
        return
    for wanted, found in zip(detect(expected, form), detect(actual, form), strict=True):
        matches = count_matches(wanted, found)
        # The first counts lost and added boxes alike: it is the F1 score.
        yield Score("matching boxes", "share", (len(wanted) + len(found)) / 2, matches)
        yield Score("float's boxes found again", "share", len(wanted), matches)
        yield Score("boxes that float has too", "share", len(found), matches)


def _mean_cosine(expected: Array, actual: Array) -> float:
    """Average the cosines of the vectors along the last axis that is longer than 1."""
    width = next((size for size in reversed(expected.shape) if size > 1), 1)
    wanted, found = expected.reshape(-1, width), actual.reshape(-1, width)
    with np.errstate(all="ignore"):
        norms = np.linalg.norm(wanted, axis=1) * np.linalg.norm(found, axis=1)
        cosines = np.clip(np.sum(wanted * found, axis=1) / norms, -1, 1)
    return float(np.where(np.isfinite(cosines), cosines, (wanted == found).all(axis=1)).mean())
