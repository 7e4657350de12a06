"""Outputs that list selected items, such as detections, whose order and number may change.

Two near-equal scores that swap places would otherwise count as two wholly wrong items.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import is_op, name_of
from quantline.signature import Array, Outputs

_MAX_PAIRS = 4_000_000


def find_selections(model: ir.Model) -> list[list[str]]:
    """Group the outputs by the NonMaxSuppression, NonZero or TopK that they follow from."""
    latest: dict[ir.Value | None, ir.Node] = {}
    for node in model.graph:
        selects = is_op(node, "NonMaxSuppression", "NonZero", "TopK", "Compress")
        source = node if selects else next((latest[v] for v in node.inputs if v in latest), None)
        # A layer mixes the items, or gives features whose place has a meaning again.
        if source is not None and not is_op(node, "Conv", "Gemm", "MatMul", "Shape", "ScatterND"):
            latest.update(dict.fromkeys(node.outputs, source))
    groups: dict[ir.Node, list[str]] = {}
    for value in model.graph.outputs:
        if value in latest:
            groups.setdefault(latest[value], []).append(name_of(value))
    return list(groups.values())


def paired(
    expected: Mapping[str, Array], actual: Mapping[str, Array], selections: Sequence[Sequence[str]]
) -> tuple[Outputs, Outputs]:
    """Reorder both so that like items share a place, and those without a partner come last."""
    first, second = dict(expected), dict(actual)
    for names in selections:
        axes = {name: _item_axis(first[name], second[name]) for name in names}
        lists = {name: axis for name, axis in axes.items() if axis is not None}
        counts = {(first[n].shape[axis], second[n].shape[axis]) for n, axis in lists.items()}
        if len(counts) != 1 or not 0 < np.prod(next(iter(counts))) <= _MAX_PAIRS:
            continue
        for outputs, order in zip((first, second), _orders(first, second, lists), strict=True):
            outputs |= {name: outputs[name].take(order, axis) for name, axis in lists.items()}
    return first, second


def _item_axis(first: object, second: object) -> int | None:
    """Return the axis whose length differs, or else the first that is longer than 1."""
    if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray)):
        return None
    if first.ndim != second.ndim or first.dtype.kind not in "biuf":
        return None
    differing = [axis for axis in range(first.ndim) if first.shape[axis] != second.shape[axis]]
    if len(differing) > 1:
        return None
    return next(iter(differing or [a for a, size in enumerate(first.shape) if size > 1]), None)


def _orders(first: Outputs, second: Outputs, axes: Mapping[str, int]) -> list[Array]:
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    name, axis = next(iter(axes.items()))
    cost = np.zeros((first[name].shape[axis], second[name].shape[axis]))
    for name, axis in axes.items():
        items = (np.moveaxis(outputs[name], axis, 0) for outputs in (first, second))
        own, other = (np.nan_to_num(a.reshape(len(a), -1).astype(float)) for a in items)
        level = np.abs(own).max(axis=0) + 1e-30  # boxes and scores count alike
        if first[name].dtype.kind == "f":
            cost = cost + cdist(own / level, other / level, "sqeuclidean")
        elif own.size:
            cost = cost + cdist(own, other, "hamming")
    matches = linear_sum_assignment(np.nan_to_num(cost, posinf=1e30))
    return [
        np.concatenate([matched, np.setdiff1d(np.arange(count), matched)])
        for matched, count in zip(matches, np.shape(cost), strict=True)
    ]
