"""Guesses the task from the float model's outputs."""

import numpy as np

from quantline.data.padding import real_positions
from quantline.data.tokens import takes_ids
from quantline.metrics.box_layouts import find_layout
from quantline.metrics.output_kinds import (
    are_shares,
    channel_axis,
    class_scores,
    is_named_as_mask,
    is_named_as_scores,
    sums_to_one,
)
from quantline.metrics.tasks.base import Task
from quantline.metrics.tasks.decisions import Guess
from quantline.metrics.tasks.sequences import find_blank

_COARSEST_MASK = 4  # in pixels of the input; a detector's grids have a stride of 8 or more


def guess_task(task: Task) -> Guess | None:
    """Go by the first output that tells a task. Boxes count wherever they are."""
    for_boxes = "map" if task.truth.path else "detections"
    if task.config.evaluation_parameters.decoder:
        return Guess(for_boxes, "the config names a decoder")
    if layout := find_layout([outputs for _, outputs in task.examples], is_named=False):
        return Guess(for_boxes, layout.description, layout.is_plain)
    if task.labels.by_item:  # labels are class indices wherever an output could have classes
        for name, kind in task.kinds.items():
            is_flat = class_scores(task.outputs[name]) is not None
            if kind == "classes" or (is_flat and task.truth.path):
                return Guess("top1", f"there are labels, and {name} has a score for each class")
    steady = [name for name in task.kinds if _has_one_width(task, name)]
    return next(filter(None, (_guess(task, name) for name in steady)), None)


def _has_one_width(task: Task, name: str) -> bool:
    """Positions and pixels may vary in number between samples, but classes and features may not."""
    first = task.outputs[name]
    if task.kinds[name] == "mask" or not first.ndim:
        return True
    if (flat := class_scores(first)) is not None:
        axis = first.ndim - 1 - first.shape[::-1].index(flat.shape[1])
    else:
        axis = channel_axis(first) if first.ndim == 4 else -1
    return all(o[name].shape[axis:][:1] == first.shape[axis:][:1] for _, o in task.examples)


def _guess(task: Task, name: str) -> Guess | None:
    kind, (item, outputs) = task.kinds[name], task.examples[0]
    output, is_named = outputs[name], is_named_as_scores(name)
    is_masked = real_positions(item.feed, name, output) is not None
    if kind == "classes" and not is_masked:
        is_plain = is_named or sums_to_one(output.reshape(len(output), -1), 1)
        return Guess("top1", f"{name} has a score for each class", is_plain)
    if kind == "tokens":
        takes_tokens = any(spec.dtype.kind in "iu" for spec in task.inputs if not spec.is_image)
        vocabulary = [s.table_rows for s in task.inputs if takes_ids(s, len(task.inputs))]
        if (
            task.has_state
            and vocabulary
            and (vocabulary[0] or output.shape[-1]) == output.shape[-1]
        ):
            return Guess("perplexity", f"{name} scores each next token, and the model has state")
        if not takes_tokens and find_blank(task, name) is not None:
            return Guess("ctc", f"{name} has class scores for each step, and many steps are blank")
        return Guess("tokens", f"{name} has class scores for each position")
    if kind == "vectors" and is_masked:
        return Guess("embedding", f"{name} has a vector for each token")
    if kind == "vectors" and class_scores(output) is not None:
        return Guess("embedding", f"{name} is one vector for each sample")
    if kind == "mask":
        return Guess("masks", f"{name} has one score for each pixel")
    if kind == "pixels":
        is_plain = is_named_as_mask(name) or sums_to_one(output, channel_axis(output))
        sides = [max(array.shape[1:], default=0) for array in item.feed.values()]
        side = max(np.delete(output.shape, [0, channel_axis(output)]))
        if is_plain or _COARSEST_MASK * side >= max(sides, default=0):
            return Guess("masks", f"{name} has class scores for each pixel", is_plain or is_named)
    is_single = output.size == len(np.atleast_1d(output)) and kind == "values"
    if is_single and (is_named or all(are_shares(o[name]) for _, o in task.examples)):
        return Guess("binary", f"{name} is one score for each sample", is_named)
    return None
