"""Which tensor files hold many samples, and which hold only one item of a fixed batch.

A row of a stacked file stands among the sample files as its *place*: a path such as `all.npy:7`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantline.files import shown
from quantline.signature import InputSpec, Shape, fits, shape_text

Sizes = tuple[int, ...]
Column = Mapping[Path, Sizes | None]  # one input's files, with the shapes that are known


@dataclass(frozen=True)
class Cut:
    """How one input's files become samples."""

    leading: dict[Path, Sizes]  # each file's axes that count its rows; none if it is read whole
    gathered: int = 0  # the rows in a batch, if a row is an item; 0 if it is a whole sample

    @property
    def count(self) -> int:
        return sum(map(math.prod, self.leading.values()))


def place_of(path: Path, row: int) -> Path:
    return path.with_name(f"{path.name}:{row}")


def batch_of(spec: InputSpec) -> int:
    """Return the size of a fixed batch. The first axis of 3xHxW is taken for colours."""
    shape = spec.shape or ()
    return 1 if len(shape) < 2 or (len(shape), shape[0]) == (3, 3) else shape[0] or 1


def cuts_of(
    inputs: Sequence[InputSpec], columns: Sequence[Column], splits_lone_file: bool
) -> list[Cut]:
    """Cut all inputs alike. With `splits_lone_file`, one batch of a dynamic size is a stack too."""
    pairs = list(zip(inputs, columns, strict=True))
    batch = max(map(batch_of, inputs))
    can_gather = batch > 1 and all(spec.shape and spec.shape[0] in (batch, None) for spec in inputs)
    if can_gather and any(_holds_items(spec, s) for spec, files in pairs for s in files.values()):
        return [_into_items(spec, files, batch) for spec, files in pairs]
    whole = [
        Cut({path: _sample_axes(shape, spec.shape) or () for path, shape in files.items()})
        for spec, files in pairs
    ]
    split = [
        _into_items(spec, files, 1) if batch == 1 and spec.shape and not spec.shape[0] else cut
        for (spec, files), cut in zip(pairs, whole, strict=True)
    ]
    counts, split_counts = ({cut.count for cut in cuts} for cuts in (whole, split))
    is_lone = all(list(cut.leading.values()) == [()] for cut in whole)
    is_lone &= splits_lone_file and any(len(spec.shape or ()) > 1 for spec in inputs)
    agrees = len(split_counts) == 1 and split_counts != counts
    return split if agrees and (is_lone or len(counts) > 1) else whole


def cut_notes(spec: InputSpec, files: Column, cut: Cut) -> list[str]:
    """Say how a file was cut, where its first axis could have been something else, such as time."""
    shape = spec.shape or ()
    is_plain = len(shape) == 4 or (shape[:1] == (1,) and None not in shape)
    doubtful = [
        (path, sizes)
        for path, sizes in files.items()
        if sizes and len(sizes) == len(shape) > 1 and sizes[0] > 1 and cut.leading[path]
    ]
    return [
        f"{shown(path)} is {shape_text(sizes)} and {spec.name!r} takes {shape_text(shape)}, so it "
        f"was read as {sizes[0]} samples. To say otherwise, save it with one more axis in front, "
        "which counts the model's whole inputs."
        for path, sizes in doubtful[: not is_plain]
    ]


def could_feed(sizes: Sizes, shape: Shape | None) -> bool:
    return _sample_axes(sizes, shape) is not None or _item_axes(sizes, shape) is not None


def _holds_items(spec: InputSpec, sizes: Sizes | None) -> bool:
    return _sample_axes(sizes, spec.shape) is None and _item_axes(sizes, spec.shape) is not None


def _into_items(spec: InputSpec, files: Column, batch: int) -> Cut:
    return Cut({path: _item_axes(sizes, spec.shape) or () for path, sizes in files.items()}, batch)


def _sample_axes(sizes: Sizes | None, shape: Shape | None) -> Sizes | None:
    """Return the axes that count whole samples, or None if the file holds none."""
    if sizes is None or shape is None or fits(sizes, shape) or fits((1, *sizes), shape):
        return ()
    is_stack = sizes and (fits(sizes[1:], shape) or fits((1, *sizes[1:]), shape))
    return sizes[:1] if is_stack and all(sizes) else None


def _item_axes(sizes: Sizes | None, shape: Shape | None) -> Sizes | None:
    """Return the axes that count items, in batches or not, or None if the file holds none."""
    if sizes is None or not shape or not all(sizes):
        return None
    count = len(sizes) - len(shape[1:])
    is_counted = count in (0, 1) or (count == 2 and sizes[1] in (1, shape[0] or sizes[1]))
    return sizes[:count] if is_counted and fits(sizes[count:], shape[1:]) else None
