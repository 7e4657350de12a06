"""Detection: how many of the float model's boxes the quantized model finds too."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from quantline.data.samples import Item
from quantline.errors import QuantlineError
from quantline.metrics.amplification import Amplifier, LogitAmplifier
from quantline.metrics.box_layouts import Layout, Separate, find_layout
from quantline.metrics.boxes import Boxes, best_classes, match_overlaps, select
from quantline.metrics.figures import Score
from quantline.metrics.pictures import as_jpeg, with_boxes
from quantline.metrics.tasks.base import Row, Task
from quantline.metrics.tasks.decisions import Decisions
from quantline.metrics.tasks.user_function import UserFunction, copied
from quantline.signature import Array, Outputs

MATCHING, CLOSELY_MATCHING = "matching boxes", "matching boxes at IoU 0.5 to 0.95"
_RECALL, _PRECISION = "float's boxes found again", "boxes that float has too"
_OVERLAPS = np.linspace(0.5, 0.95, 10)
_NEAR_THRESHOLD = 0.5  # a score of this share of the threshold is felt, as noise may lift it over
_USAGE = (
    "Write it as `def decode(outputs)`, returning boxes as [N, 4] left, top, right and bottom "
    "edges, and scores from 0 to 1: as [N, classes], or as [N] with the classes as a third array."
)


def make_metric(task: Task, name: str) -> "Detections":
    if decoder := task.config.evaluation_parameters.decoder:
        layout: Layout | None = _Decoded(task, UserFunction(decoder, task.config.folder, _USAGE))
    else:
        layout = find_layout([outputs for _, outputs in task.examples], is_named=True)
    if layout is None:
        raise QuantlineError(
            f"{name} found no boxes with scores: {task.shapes}. If these are a head's raw grids, "
            f"set decoder to your own module:function. {_USAGE}"
        )
    if name == "map" and task.truth.items:
        from quantline.metrics.tasks.mean_precision import MeanPrecision

        return MeanPrecision(task, name, layout)
    return Detections(task, name, layout)


class Detections(Decisions[list[Boxes]]):
    noun, decisive, default_agreement = "detections", (_RECALL, _PRECISION), 97
    felt_part = "without empty boxes"

    def __init__(self, task: Task, name: str, layout: Layout) -> None:
        super().__init__(task, dict.fromkeys(layout.names, "boxes"))
        self.name, self.layout, self._threshold = name, layout, task.threshold(layout.least_score)
        self.lead = CLOSELY_MATCHING if name == "map" else MATCHING
        self.sought = f"a box scoring over {self._threshold:g}"
        self.is_thread_safe, self._others = not isinstance(layout, _Decoded), {}

    def read(self, item: Item, outputs: Outputs) -> list[Boxes]:
        return self.found_in(item, outputs, self._threshold)

    def found_in(self, item: Item, outputs: Outputs, least_score: float) -> list[Boxes]:
        layout = self.layout
        images = (
            layout.decode(item, outputs)
            if isinstance(layout, _Decoded)
            else layout.candidates(outputs)
        )
        return [select(boxes, least_score, layout.suppresses) for boxes in images]

    def agreement(self, wanted: list[Boxes], found: list[Boxes]) -> Iterator[Score]:
        for was, now in zip(wanted, found, strict=True):
            overlaps, both = match_overlaps(was, now), (len(was) + len(now)) / 2
            matches = int(np.count_nonzero(overlaps))
            # The first counts lost and added boxes alike: it is the F1 score.
            yield Score(MATCHING, "share", both, matches)
            yield Score(_RECALL, "share", len(was), matches)
            yield Score(_PRECISION, "share", len(now), matches)
            if self.lead == CLOSELY_MATCHING:
                closely = float(np.mean(overlaps[:, None] >= _OVERLAPS, axis=1).sum())
                yield Score(CLOSELY_MATCHING, "share", both, closely)

    def with_other_outputs(self, row: Row, expected: Outputs, actual: Outputs) -> Row:
        return row

    def answer(self, reading: list[Boxes]) -> str:
        count = sum(map(len, reading))
        return f"{count} box" + "es" * (count != 1)

    def felt(self, item: Item, expected: Outputs, actual: Outputs) -> tuple[Outputs, Outputs]:
        layout = self.layout
        if layout.is_listed or isinstance(layout, _Decoded):
            return expected, actual
        was, now = (np.array([b.scores for b in layout.candidates(o)]) for o in (expected, actual))
        boxes = was > _NEAR_THRESHOLD * self._threshold
        scores = boxes | ~(now <= self._threshold)  # a NaN is felt too
        return layout.cleared(expected, boxes, scores), layout.cleared(actual, boxes, scores)

    def amplifier(self, expected: Outputs, actual: Outputs) -> Amplifier:
        layout = self.layout
        names = () if layout.is_listed else layout.names
        if isinstance(layout, Separate) and layout.activation != "none":
            axis = None if layout.activation == "sigmoid" else -1 - layout.classes_first
            return LogitAmplifier(expected, actual, names, layout.scores, axis)
        return Amplifier(expected, actual, names, mixed=len(names) == 1 and self.is_thread_safe)

    def draw(self, pixels: Array, wanted: list[Boxes], found: list[Boxes]) -> list[str]:
        pairs = ((wanted[0], found[0]), (found[0], wanted[0]))
        return [
            as_jpeg(with_boxes(pixels, self.in_pixels(own, pixels), match_overlaps(own, other) > 0))
            for own, other in pairs
        ]

    def in_pixels(self, boxes: Boxes, picture: Array) -> Boxes:
        sides = np.tile(picture.shape[1::-1], 2) if self.layout.in_shares else 1
        return replace(boxes, corners=boxes.corners * sides)


class _Decoded(Layout):
    """Raw outputs that the user's function turns into boxes."""

    def __init__(self, task: Task, function: UserFunction) -> None:
        self.names, self._function = list(task.kinds), function
        self.description = f"{function.reference} decodes its boxes"
        corners = [self.decode(*example)[0].corners for example in task.examples]
        self.in_shares = all(np.abs(found).max(initial=0) <= 2 for found in corners)

    def candidates(self, outputs: Outputs) -> list[Boxes]:
        return self.decode(Item("a sample", ()), outputs)

    def decode(self, item: Item, outputs: Outputs) -> list[Boxes]:
        with np.errstate(all="ignore"):  # amplified errors may overflow its exponentials
            result = self._function(item, copied(outputs), inputs=copied(item.feed))
        try:
            corners, scores, *classes = (np.asarray(part, float) for part in result)  # type: ignore[attr-defined]
            corners = corners.reshape(-1, 4)
            boxes = best_classes(corners, scores.reshape(len(corners), -1 if scores.size else 1))
            if (scores < 0).any() or (scores > 1.001).any():
                raise ValueError("its scores are not between 0 and 1")
            if classes:
                return [replace(boxes, classes=classes[0].reshape(len(corners)))]
        except (TypeError, ValueError) as error:
            raise QuantlineError(
                f"{self._function.reference} gave no boxes for {item.name}: {error}. {_USAGE}"
            ) from error
        self.class_count = scores.size // len(corners) if len(corners) else self.class_count
        return [boxes]
