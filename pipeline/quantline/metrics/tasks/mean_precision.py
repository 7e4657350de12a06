"""`map`: both models' mean average precision on the user's annotated images, as COCO defines it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantline.data.annotations import read_annotations
from quantline.data.geometry import placement
from quantline.data.samples import Item
from quantline.errors import QuantlineError
from quantline.metrics.average_precision import Matches, map_figures, match_image
from quantline.metrics.box_layouts import Layout
from quantline.metrics.figures import Evaluation, Figure
from quantline.metrics.tasks.base import Row, Task
from quantline.metrics.tasks.detections import Detections
from quantline.signature import Outputs

_LEAST_SCORE = 0.001  # the precision curve needs the unlikely boxes too
_NEAR_NOTHING = 1.0  # mAP 50 in percent


@dataclass(frozen=True)
class _Matched(Row):
    name: str = ""
    matches: tuple[Matches, ...] = ()  # of each model


class MeanPrecision(Detections):
    has_labels = True

    def __init__(self, task: Task, name: str, layout: Layout) -> None:
        super().__init__(task, name, layout)
        truth, self._images = task.truth, task.truth.images
        annotations = read_annotations(truth.path, truth.items, layout.class_count)
        self._objects, self.notes = annotations.by_item, annotations.notes

    def label(self, item: Item) -> str | None:
        objects = self._objects.get(item.name) if self.has_labels else None
        return None if objects is None else f"{len(objects.classes)} object(s)"

    def compare(self, item: Item, expected: Outputs, actual: Outputs) -> Row:
        row = super().compare(item, expected, actual)
        if not self.has_labels or item.name not in self._objects:
            return row
        matches = tuple(self._match(item, outputs) for outputs in (expected, actual))
        return _Matched(row.scores, row.decisions, row.sqnr_db, row.describe, item.name, matches)

    def summarize(self, rows: Iterable[Row]) -> Evaluation:
        if not self.has_labels:
            return super().summarize(rows)
        found: dict[str, tuple[Matches, ...]] = {}

        def annotated() -> Iterator[Row]:
            for row in rows:
                if isinstance(row, _Matched):
                    found[row.name] = row.matches
                    yield row

        def figures() -> list[Figure]:  # the annotations' order breaks ties between scores
            pairs = [found[name] for name in self._objects if name in found]
            return map_figures(*zip(*pairs, strict=True)) if pairs else []

        return self.evaluation(annotated(), figures)

    def doubts(self, figures: Sequence[Figure]) -> list[str]:
        if not (self.has_labels and figures) or (figures[1].float_value or 0) > _NEAR_NOTHING:
            return []
        return [
            "The float model finds almost none of the labelled objects, so the drop says little. "
            "Check the classes' numbering, the transformers, and the colour order."
        ]

    def _match(self, item: Item, outputs: Outputs) -> Matches:
        boxes, *others = self.found_in(item, outputs, _LEAST_SCORE)
        if others:
            raise QuantlineError(
                f"{item.name} holds a batch. For map, give one image in each file."
            )
        objects = self._objects[item.name]
        if self._images:
            where = placement(self._images, item.path)
            sides = [where.input_width, where.input_height] * 2 if self.layout.in_shares else 1
            corners = where.to_original(boxes.corners * sides) / ([where.width, where.height] * 2)
        elif self.layout.in_shares:  # a tensor is taken to show the whole image
            corners = boxes.corners
        elif (picture := self.picture(item)) is not None:
            corners = boxes.corners / np.tile(picture.shape[1::-1], 2)
        elif objects.size:
            corners = boxes.corners / np.tile(objects.size, 2)
        else:
            raise QuantlineError(
                f"The size of the image behind {item.name} is not known, so its boxes cannot be "
                "compared with the labels. Put the images themselves in data_dir."
            )
        return match_image(
            replace(boxes, corners=corners), objects.corners, objects.classes, objects.crowd
        )
