"""Tracks the order in which each tensor's axes are stored, so that few have to be moved.

TFLite's convolutions take channels last. Their results stay so, ONNX's Transpose only renames
axes, and a TRANSPOSE is written only where an operator needs another order than it finds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from quantline.export.tflite.builder import Builder
from quantline.export.tflite.subgraph import Sizes, Tensor


@dataclass(frozen=True)
class View:
    """An ONNX value: `order` gives the ONNX axis at each of the stored tensor's axes."""

    tensor: Tensor
    order: tuple[int, ...]

    @classmethod
    def plain(cls, tensor: Tensor) -> "View":
        return cls(tensor, tuple(range(len(tensor.shape))))

    @property
    def rank(self) -> int:
        return len(self.order)

    @property
    def shape(self) -> Sizes:
        return tuple(self.tensor.shape[self.stored(axis)] for axis in range(self.rank))

    def stored(self, axis: int) -> int:
        """Return where an ONNX axis is stored."""
        return self.order.index(axis % self.rank)

    def of(self, tensor: Tensor) -> "View":
        return View(tensor, self.order)

    def transposed(self, permutation: Sequence[int]) -> "View":
        return View(self.tensor, tuple(map(list(permutation).index, self.order)))

    def with_last_two_swapped(self) -> "View":
        return self.transposed([*range(self.rank - 2), self.rank - 1, self.rank - 2])


def arranged(builder: Builder, view: View, order: Sequence[int] | None = None) -> View:
    """Store the value in this order, by default ONNX's own."""
    order = tuple(range(view.rank) if order is None else order)
    return View(builder.transpose(view.tensor, list(map(view.stored, order))), order)


def channels_last(builder: Builder, view: View) -> View:
    return arranged(builder, view, (0, *range(2, view.rank), 1))


def with_axis_last(builder: Builder, view: View, axis: int) -> View:
    axis %= view.rank
    return arranged(builder, view, [*(other for other in view.order if other != axis), axis])


def reshaped(builder: Builder, view: View, shape: Sequence[int]) -> View:
    """Reshape in the stored order as far as possible.

    A reshape turns groups of old axes into groups of new ones. Only within a group does the order
    of the axes matter.
    """
    groups = _matching_groups(view.shape, shape)
    groups.sort(key=lambda group: min(map(view.stored, group[0])))
    old, new = (
        _with_unit_axes([axis for group in groups for axis in group[side]], sizes)
        for side, sizes in enumerate((view.shape, shape))
    )
    tensor = arranged(builder, view, old).tensor
    return View(builder.reshape(tensor, [shape[axis] for axis in new]), new)


def with_rank(builder: Builder, view: View, rank: int) -> View:
    """Add leading axes of size 1, as broadcasting does."""
    return (
        view
        if view.rank >= rank
        else reshaped(builder, view, (1,) * (rank - view.rank) + view.shape)
    )


def aligned(builder: Builder, views: Sequence[View]) -> list[View]:
    """Give operands one rank and one order: that of the largest that is not a constant."""
    rank = max(view.rank for view in views)
    views = [with_rank(builder, view, rank) for view in views]
    lead = max(views, key=lambda view: (view.tensor.data is None, view.tensor.size))
    return [arranged(builder, view, lead.order) for view in views]


def _matching_groups(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """Pair the shortest runs of axes longer than 1 that hold equally many values."""
    left = [[axis for axis, size in enumerate(shape) if size > 1] for shape in (old, new)]
    groups = []
    while left[0]:
        olds, news = [left[0].pop(0)], [left[1].pop(0)]
        while excess := math.prod(old[a] for a in olds) - math.prod(new[a] for a in news):
            (news if excess > 0 else olds).append(left[excess > 0].pop(0))
        groups.append((olds, news))
    return groups


def _with_unit_axes(order: list[int], shape: Sequence[int]) -> tuple[int, ...]:
    for axis, size in enumerate(shape):
        if size == 1:
            order.insert(axis, axis)
    return tuple(order)
