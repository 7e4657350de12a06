"""Segmentation: the overlap of two models' masks, or of each with the user's label images."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from quantline.data.label_images import LabelImages
from quantline.data.samples import Item
from quantline.errors import QuantlineError
from quantline.metrics.amplification import log_odds
from quantline.metrics.figures import Score
from quantline.metrics.output_kinds import Kind, are_shares, channel_axis
from quantline.metrics.pictures import as_jpeg, with_mask
from quantline.metrics.signal import holds_labels
from quantline.metrics.tasks.agreement import MASK_IOU, SAME_PIXEL, best_class
from quantline.metrics.tasks.base import Task
from quantline.metrics.tasks.decisions import Decisions
from quantline.signature import Array, Outputs


def make_metric(task: Task, name: str) -> "Masks":
    outputs = [output for output in task.kinds if task.outputs[output].ndim in (3, 4)]
    if not outputs:
        raise QuantlineError(
            f"masks needs an output with a height and a width, but {task.shapes}. "
            "Set metric to the model's task, or to your own module:function."
        )
    return Masks(task, max(outputs, key=lambda output: task.kinds[output] in ("mask", "pixels")))


class Masks(Decisions[Array]):
    """A reading is [batch, height, width], with each pixel's class. Class 0 is the background."""

    name, noun, decisive, sought = "masks", "mask pixels", (MASK_IOU,), "a pixel of a mask"

    def __init__(self, task: Task, output: str) -> None:
        example = task.outputs[output]
        self._axis = channel_axis(example) if example.ndim == 4 else None
        self._classes = example.shape[self._axis] if self._axis else 1
        self._has_classes = self._classes > 1
        kind: Kind = "pixels" if self._has_classes else "mask"
        super().__init__(task, {output: kind})
        if holds_labels(example) and example.dtype.kind != "b":  # it gives the classes themselves
            self._classes = np.iinfo(np.uint8).max
        self._threshold = task.threshold(0.5)
        if not all(are_shares(outputs[output]) for _, outputs in task.examples):
            self._threshold = float(log_odds(np.array(self._threshold), 0))
        self.lead = SAME_PIXEL if self._has_classes and not task.metric else MASK_IOU
        truth, self._images = task.truth, None
        if truth.path:
            self._images = LabelImages(truth.path, truth.items, truth.images)
            self.has_labels, self.notes = True, self._images.notes

    def read(self, item: Item, outputs: Outputs) -> Array:
        output = outputs[self.output]
        if self._has_classes and self._axis:
            return best_class(output, self._axis)
        output = output.squeeze(self._axis) if self._axis else output
        return (output if holds_labels(output) else output > self._threshold).astype(np.int16)

    def agreement(self, wanted: Array, found: Array) -> Iterator[Score]:
        shared, either = _overlap(wanted, found)
        yield Score(MASK_IOU, "share", either, shared)
        if self._has_classes:
            yield Score(SAME_PIXEL, "share", wanted.size, int(np.sum(wanted == found)))

    def accuracy(self, item: Item, wanted: Array, found: Array) -> Iterator[Score]:
        assert self._images is not None
        if (truth := self._images.read(item, wanted.shape[1:], self._classes)) is None:
            return
        known = truth >= 0
        answers = [reading[0][known] for reading in (wanted, found)]
        (before, old_union), (after, union) = (_overlap(truth[known], a) for a in answers)
        score = Score("IoU with the labels", "hits", before, after, (old_union, union))
        yield score
        before, after = (int(np.sum(answer == truth[known])) for answer in answers)
        totals = (int(known.sum()),) * 2
        yield replace(score, name="pixel accuracy", reference=before, value=after, totals=totals)

    def answer(self, reading: Array) -> str:
        return f"{np.count_nonzero(reading):,} pixels"

    def draw(self, pixels: Array, wanted: Array, found: Array) -> list[str]:
        same = wanted[0] == found[0]
        masks: Sequence[Array] = (wanted[0] != 0, found[0] != 0)
        return [as_jpeg(with_mask(pixels, mask, same | ~mask)) for mask in masks]


def _overlap(first: Array, second: Array) -> tuple[int, int]:
    """Count the pixels of the intersection and of the union, summed over the classes but 0."""
    shared = np.count_nonzero((first == second) & (first != 0))
    return int(shared), int(np.count_nonzero(first) + np.count_nonzero(second) - shared)
