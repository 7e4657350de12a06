"""Raises the fewest and cheapest nodes to float until the aim holds, and those slower in int8."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

from quantline.graph.layers import find_layers
from quantline.quantize.balance import Balance
from quantline.quantize.plan import Choices, NodeChoice
from quantline.tune.costs import estimated_costs, timed_costs
from quantline.tune.effort import MAX_SIZE_RATIO
from quantline.tune.frontier import Frontier, Point
from quantline.tune.ranking import weight_losses
from quantline.tune.trials import Trials

_Item = TypeVar("_Item")
_FREE = 1.015  # a predicted slowdown below this is none
_SAME, _FASTER = 1.03, 0.93  # measured ratios between these are timing noise
_MIN_FREE_GAIN_DB = 0.3
_NEAR_DB = 1.0  # of the best possible, where the aim is out of reach


class PrecisionSearch:
    def __init__(self, trials: Trials, choices: Choices, losses: Mapping[str, float]) -> None:
        self.trials, self.base, self.workshop = trials, choices, trials.workshop
        draft, target = self.workshop.draft(choices), self.workshop.target
        workload = trials.workload.extended_to(draft.model)
        nodes = draft.plan.nodes
        layers = {
            name: layer
            for name, layer in find_layers(draft.model).items()
            if nodes[name].precision in ("int8", "dynamic")
        }
        if target.runs_here:
            costs = timed_costs(draft.model, layers, workload, target)
        else:
            costs = estimated_costs(layers, workload)
        frontier = Frontier(draft.model, draft.plan, workload, costs, losses)
        self.start, self.points = frontier.point(frozenset()), frontier.points()

    def run(self, aim_db: float, required: bool) -> Choices:
        """With `required`, the aim comes before the file's size, and before a near miss."""
        trials = self.trials
        point, choices = self._free_step()
        if self._sqnr(choices) < aim_db:
            choices = self._reach(point, choices, aim_db, required)
        in_float = self._with_floats(choices, self.points[-1].floats, "int8 is slower here")
        if self.workshop.target.runs_here and choices != in_float:
            slowdown = trials.slowdown(choices, None)
            if slowdown > 1:
                reason = f"in integers it took {slowdown:.2f} of the float model's time"
                trials.record("compute everything in float", True, reason)
                choices = in_float
        return choices

    def _free_step(self) -> tuple[Point, Choices]:
        """The most accurate of the fastest plans, if measuring bears the prediction out."""
        trials, fastest = self.trials, self.points[0]
        point = [point for point in self.points if point.time <= _FREE * fastest.time][-1]
        if not point.floats:
            return self.start, self.base
        candidate = self._with_floats(
            self.base, fastest.floats & point.floats, "int8 is slower here"
        )
        candidate = self._with_floats(candidate, point.floats, "float gains accuracy at no cost")
        score = trials.score(candidate, trials.all)
        gain = score.gain_over(trials.score(self.base, trials.all))
        slowdown = point.time / self.start.time
        if self.workshop.target.runs_here:
            slowdown = trials.slowdown(candidate, self.base)
        kept = slowdown <= (_SAME if gain >= _MIN_FREE_GAIN_DB else _FASTER)
        reason = f"{gain:+.2f} dB for {slowdown:.2f} of the time"
        trials.record(
            f"float for {len(point.floats)} node(s) where it is no slower", kept, reason, score
        )
        return (point, candidate) if kept else (self.start, self.base)

    def _reach(self, point: Point, choices: Choices, aim_db: float, required: bool) -> Choices:
        reason = f"raised to float to reach {aim_db:.1f} dB"
        further = [other for other in self.points if other.loss < point.loss] or self.points[-1:]
        ceiling = self._with_floats(choices, further[-1].floats, reason)
        if self._sqnr(ceiling) < aim_db + _NEAR_DB:
            choices = self._raise_weights(choices, ceiling, aim_db + _NEAR_DB, required)
            best = self._sqnr(self._with_floats(choices, further[-1].floats, reason))
            if best < aim_db + _NEAR_DB and not (required and best >= aim_db):
                aim_db = best - _NEAR_DB
                if self._sqnr(choices) >= aim_db:
                    return choices
        options = [self._with_floats(choices, other.floats, reason) for other in further]
        found = _first(range(len(options)), lambda index: self._sqnr(options[index]) >= aim_db)
        cost = f"the cheapest set to reach {aim_db:.1f} dB; "
        cost += f"predicted to take {further[found].time / point.time:.2f} of the time"
        score = self.trials.score(options[found], self.trials.all)
        self.trials.record(f"float for {len(further[found].floats)} node(s)", True, cost, score)
        return options[found]

    def _raise_weights(
        self, choices: Choices, ceiling: Choices, aim_db: float, required: bool
    ) -> Choices:
        """8-bit weights alone miss the aim: keep in float32 those with the most loss a byte."""
        layers, losses = self.workshop.layers, weight_losses(self.trials, ceiling)
        ranked = sorted(losses, key=lambda name: -losses[name] / layers[name].weight.size)
        room = sum(layers[name].weight.size for name in ranked) * (MAX_SIZE_RATIO - 0.25) / 0.75
        room = math.inf if required else room
        allowed = []
        for name in ranked:
            if layers[name].weight.size <= room:
                allowed.append(name)
                room -= layers[name].weight.size
        choice = NodeChoice(precision="float32", reason="8-bit weights cost too much accuracy here")

        def raised(base: Choices, count: int) -> Choices:
            return base.but(nodes=base.nodes | dict.fromkeys(allowed[:count], choice))

        best = self._sqnr(raised(ceiling, len(allowed)))
        goal = aim_db if best >= aim_db else best - _NEAR_DB / 2
        count = _first(range(len(allowed) + 1), lambda n: self._sqnr(raised(ceiling, n)) >= goal)
        if count:
            reason = f"with 8-bit weights everywhere, {self._sqnr(ceiling):.1f} dB is the most"
            self.trials.record(f"float32 weights for {count} layer(s)", True, reason)
        return raised(choices, count)

    def _with_floats(self, choices: Choices, floats: Collection[str], reason: str) -> Choices:
        layers, chains = self.workshop.layers, self.workshop.chains
        added = {
            name: NodeChoice(
                precision="int8_weights" if name in layers else "float32", reason=reason
            )
            for name in sorted(floats)
        }
        nodes = added | choices.nodes
        equalized = {
            tensor: factors
            for tensor, factors in choices.equalized.items()
            if chains[tensor].is_free or any(c.name not in nodes for c in chains[tensor].layers)
        }
        return choices.but(nodes=nodes, equalized=equalized)

    def _sqnr(self, choices: Choices) -> float:
        return self.trials.score(choices, self.trials.all).sqnr_db


def drop_spare_equalizers(
    trials: Trials,
    choices: Choices,
    balances: Mapping[str, Balance],
    losses: Mapping[str, float],
    aim_db: float,
) -> Choices:
    """Each Mul costs time, so remove those that the aim does not need, the least useful first."""
    chains = trials.workshop.chains

    def worth(tensor: str) -> float:
        loss = sum(losses.get(name, 0) for name in trials.workshop.changed_with(tensor))
        return loss * (balances[tensor].gain - 1) / (trials.workload.size(tensor) or 1)

    paid = sorted((t for t in choices.equalized if not chains[t].is_free), key=worth, reverse=True)

    def keeping(count: int) -> Choices:
        spare = paid[count:]
        return choices.but(equalized={t: f for t, f in choices.equalized.items() if t not in spare})

    counts = sorted({len(paid) * quarter // 4 for quarter in range(1, 5)})
    count = _first(counts, lambda n: trials.score(keeping(n), trials.all).sqnr_db >= aim_db)
    if count < len(paid):
        score = trials.score(keeping(count), trials.all)
        name = f"no Mul for {len(paid) - count} of those tensors"
        trials.record(name, True, f"{aim_db:.1f} dB holds without them", score)
    return keeping(count)


def _first(items: Sequence[_Item], holds: Callable[[_Item], bool]) -> _Item:
    """By bisection; the last item if no other holds."""
    return items[bisect_left(items, True, hi=len(items) - 1, key=holds)]
