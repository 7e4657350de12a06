"""The best sets of nodes to leave in float, from the fastest to the most accurate.

Time is each node's own, plus a conversion wherever a tensor's users differ in kind. A tensor adds
its loss if any of its users works in integers. Both are submodular, so for each price of loss the
set with the least time + price · loss is a minimum cut.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import chain, pairwise

import numpy as np
import onnx_ir as ir

from quantline.calibrate.workload import Workload
from quantline.graph.editing import activations_of, is_op, name_of
from quantline.graph.layers import find_layers
from quantline.quantize.plan import Plan
from quantline.search.costs import Costs
from quantline.search.min_cut import Term, cheapest_labels

# Of all the loss, in units of all the time.
_PRICES = np.append(0, 2.0 ** (np.arange(-24, 49) / 2))
_FINE_STEP, _MOST_PARTS = 0.04, 12  # a larger rise in time is split, into so many parts at most


@dataclass(frozen=True)
class Point:
    floats: frozenset[str]
    time: float
    loss: float


class Frontier:
    def __init__(
        self,
        model: ir.Model,
        plan: Plan,
        workload: Workload,
        costs: Costs,
        losses: Mapping[str, float],
    ) -> None:
        self._plan = plan
        self.units = [n for n in plan.nodes if self._unit(n) == n]
        self._times = list(self._time_terms(model, workload, costs))
        self._losses = list(self._loss_terms(model, losses))
        self._fixed = sum(
            2 * costs.per_conversion * _size(node, workload)
            + workload.macs.get(name_of(node), 0) * _time_per_mac(costs, workload)
            for node in model.graph
            if self._unit(name_of(node)) is None
        ) + costs.per_start * sum(workload.runs.values())

    def point(self, floats: frozenset[str]) -> Point:
        time = sum(term.cost(floats) for term in self._times)
        loss = sum(term.cost(floats) for term in self._losses)
        return Point(floats, self._fixed + time, loss)

    def fastest(self, pinned: Collection[str]) -> Point:
        return self.point(cheapest_labels(self.units, self._times, pinned))

    def best_within(self, time: float, pinned: Collection[str]) -> Point:
        """Return the last corner of the frontier that takes no more time, or else the first."""
        corner = self._corners(pinned)
        count = bisect_left(range(_PRICES.size), True, key=lambda n: corner(n).time > time)
        return corner(max(0, count - 1))

    def _corners(self, pinned: Collection[str]) -> Callable[[int], Point]:
        """Return what finds the best set at each of the prices."""
        start = self.point(frozenset())

        @cache
        def corner(index: int) -> Point:
            price = _PRICES[index] * start.time / start.loss if start.loss else 0
            terms = self._times + [term.times(price) for term in self._losses]
            return self.point(cheapest_labels(self.units, terms, pinned))

        return corner

    def points(self, pinned: Collection[str] = ()) -> list[Point]:
        """Return the frontier, fastest first. The `pinned` nodes stay in integers throughout."""
        corner = self._corners(pinned)

        def after(low: int, high: int) -> list[Point]:
            """The sets grow with the price, so none lies between two equal ones."""
            if corner(low) == corner(high) or high == low + 1:
                return [corner(high)]
            return after(low, middle := (low + high) // 2) + after(middle, high)

        found = {point.floats: point for point in (corner(0), *after(0, _PRICES.size - 1))}
        last = self.point(frozenset(self.units).difference(pinned))
        corners = [point for point in found.values() if point != last] + [last]
        between = (self._between(*pair) for pair in pairwise(corners))
        return [corners[0], *chain.from_iterable(between)]

    def _between(self, first: Point, last: Point) -> list[Point]:
        """Return points after `first`, ending with `last`.

        Minimum cuts give only the convex hull, whose next corner may move a whole backbone to
        float. Its first or its last nodes alone may be enough.
        """
        added = [unit for unit in self.units if unit in last.floats - first.floats]
        parts = min(len(added), _MOST_PARTS, int((last.time / (first.time or 1) - 1) / _FINE_STEP))
        counts = [len(added) * part // parts for part in range(1, parts)]
        ends = [end for count in counts for end in (added[:count], added[-count:])]
        points = [first]
        for point in sorted(
            (self.point(first.floats.union(e)) for e in ends), key=lambda p: p.time
        ):
            if first.time <= point.time < last.time and last.loss < point.loss < points[-1].loss:
                points.append(point)
        return [*points[1:], last]

    def units_of(self, names: Collection[str]) -> set[str]:
        return set(filter(None, map(self._unit, names)))

    def _unit(self, name: str) -> str | None:
        """Name the node whose precision this one follows, or None if it is always float."""
        node = self._plan.nodes.get(name)
        if node is None or not node.is_integer:
            return None
        return self._unit(node.fused_into) if node.fused_into else name

    def _users(self, model: ir.Model) -> Iterator[tuple[str, list[str | None]]]:
        """Yield each tensor that integer nodes touch, and the units that make and read it."""
        nodes = self._plan.nodes
        for value in activations_of(model.graph):
            maker = name_of(value.producer())
            users = [self._unit(maker) if maker and nodes[maker].integer_output else None]
            for reader, index in value.uses():
                node = nodes.get(name_of(reader))
                reads = node and (index in node.inputs or node.precision == "dynamic")
                users.append(self._unit(name_of(reader)) if reads else None)
            if any(users):
                yield name_of(value), users + [None] * value.is_graph_output()

    def _time_terms(self, model: ir.Model, workload: Workload, costs: Costs) -> Iterator[Term]:
        layers = find_layers(model)
        for node in model.graph:
            name = name_of(node)
            if name in costs.in_float:
                yield Term((name,), costs.in_integers[name], costs.in_float[name])
            elif self._unit(name) == name:  # an element-wise operator moves a quarter of the bytes
                yield Term((name,), if_any_float=costs.per_conversion * _size(node, workload) / 2)
        for name in self._plan.choices.per_row:
            # Three more passes over the input, and one over the output.
            layer = layers[name]
            passes = 3 * workload.size(name_of(layer.input)) + _size(layer.node, workload)
            yield Term(tuple(filter(self._unit, [name])), costs.per_conversion * passes)
        for tensor, users in self._users(model):
            start = costs.per_start * workload.runs.get(tensor, 0)
            yield Term.unless_alike(users, costs.per_conversion * workload.size(tensor) + start)
        before: dict[ir.Value | None, ir.Node] = {}  # the latest convolution behind each tensor
        for node in model.graph:
            last = next((before[value] for value in node.inputs if value in before), None)
            if is_op(node, "Conv") and node.name in layers:
                users = [self._unit(name_of(last)), self._unit(name_of(node))]
                size = workload.size(source := name_of(node.inputs[0]))
                time = costs.per_reorder * size + costs.per_start * workload.runs.get(source, 0)
                yield Term.unless_alike(users, time * (last is not None))
                last = node
            if last is not None:
                before.update(dict.fromkeys(node.outputs, last))

    def _loss_terms(self, model: ir.Model, losses: Mapping[str, float]) -> Iterator[Term]:
        sharing: dict[str, list[str]] = defaultdict(list)
        for tensor, users in self._users(model):
            sharing[self._plan.scale_owner(tensor)] += filter(None, users)
        for tensor, units in sharing.items():
            yield Term(tuple(dict.fromkeys(units)), if_any_integer=losses.get(tensor, 0))


def _size(node: ir.Node, workload: Workload) -> int:
    return sum(workload.size(name_of(output)) for output in node.outputs)


def _time_per_mac(costs: Costs, workload: Workload) -> float:
    return sum(costs.in_float.values()) / (sum(workload.macs[name] for name in costs.in_float) or 1)
