"""Mixed precision: moves to float the nodes that int8 slows down, and those that the aim needs."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial

from quantline.quantize.equalization.factors import Equalization
from quantline.quantize.plan import FLOAT_PRECISIONS, Choices, NodeChoice
from quantline.search import thresholds
from quantline.search.bisection import first_that
from quantline.search.costs import Costs
from quantline.search.fast_rules import find_heads
from quantline.search.front_end import before_a_log
from quantline.search.frontier import Frontier, Point
from quantline.search.goal import Goal
from quantline.search.ranking import weight_losses
from quantline.search.trials import Trials

_SLOWER = "int8 is slower than float on this machine"


class PrecisionSearch:
    def __init__(
        self,
        trials: Trials,
        choices: Choices,
        losses: Callable[[], Mapping[str, float]],
        costs: Costs,
        equalizations: Mapping[str, Equalization],
    ) -> None:
        self.trials, self.quantizer, self.equalizations = trials, trials.quantizer, equalizations
        draft = self.quantizer.draft(choices)
        workload, self._losses = trials.workload.extended_to(draft.model), losses
        self._frontier_for = partial(Frontier, draft.model, draft.plan, workload, costs)
        # Until sensitivities are needed, every tensor counts alike.
        self._rough = self._frontier_for(dict.fromkeys(draft.plan.tensors, 1.0))
        self.forced = self._rough.units_of(choices.forced)
        self._movable = frozenset(self._rough.units) - self.forced
        # A float skip connection would keep the runtime from fusing the layer before it.
        nodes = draft.plan.nodes
        skips = [name for name, node in nodes.items() if node.inputs and not node.integer_output]
        self.body = {*costs.in_float, *skips} - find_heads(draft.model, workload)

    @cached_property
    def _frontier(self) -> Frontier:
        return self._frontier_for(self._losses())

    @cached_property
    def _points(self) -> list[Point]:
        return self._frontier.points(self.forced)

    def float_where_faster(self, choices: Choices) -> Choices:
        if not self.quantizer.target.runs_here:
            return choices
        fastest, time = self._rough.fastest(self.forced), self.predicted_time(choices)
        if fastest.time * thresholds.TIMING_NOISE > time or not fastest.floats:
            return choices
        candidate = self._with_floats(choices, fastest.floats, _SLOWER)
        is_slower, timed = self.trials.timings.is_clearly_slower(candidate, choices)
        name = f"float for {len(fastest.floats)} node(s) that int8 slows down"
        reason = f"predicted to take {fastest.time / time:.2f} of the time"
        self.trials.record(name, not is_slower, reason + f"; but it took {timed}" * is_slower)
        return choices if is_slower else candidate

    def never_slower(self, choices: Choices) -> Choices:
        in_float = self.in_float(choices, _SLOWER)
        if not self.quantizer.target.runs_here or choices == in_float:
            return choices
        predicted = self.predicted_time(choices) / (self.predicted_time(in_float) or 1)
        # A trial's own time is relative to the float model's in onnxruntime.
        seen = (
            None if self.trials.task.runtime else self.trials.evaluator.relative_time(choices.key)
        )
        if max(predicted, seen or 1) < thresholds.SURELY_FASTER:
            return choices
        is_slower, timed = self.trials.timings.is_clearly_slower(choices, None)
        if is_slower:
            self.trials.record("float for every node", True, f"with integers it took {timed}")
        return in_float if is_slower else choices

    def float_at_no_cost(self, choices: Choices) -> Choices:
        """Try float for heads and nodes between layers. A tie in time keeps other layers int8."""
        if self.quantizer.target.float_is_costly:
            return choices
        trials, point = self.trials, self._rough.point(self._floats(choices))
        most, pinned = thresholds.FREE_SLOWDOWN * point.time, self.body - point.floats
        floats = self._rough.best_within(most, self.forced | pinned).floats - point.floats
        if not floats or self._rough.point(point.floats | floats).time > most:
            return choices
        reason = "float gains accuracy here and costs no time"
        candidate = self._with_floats(choices, floats, reason)
        gain, _, samples = trials.gain(candidate, choices)
        score = trials.score(candidate, samples)
        kept, reason = gain >= thresholds.MIN_FREE_FLOAT_GAIN_DB, f"{gain:+.2f} dB"
        if kept and self.quantizer.target.runs_here:
            is_slower, timed = trials.timings.is_clearly_slower(candidate, choices)
            kept, reason = not is_slower, reason + f"; but it took {timed}" * is_slower
        trials.record(f"float for {len(floats)} node(s) that cost no time", kept, reason, score)
        return candidate if kept else choices

    def reach(self, choices: Choices, goal: Goal) -> Choices:
        """Move the cheapest set of nodes to float that meets the goal.

        A required goal comes before the file's size, and before a near miss.
        """
        trials, point = self.trials, self._point(choices)
        reason = f"raised to float to reach {goal}"
        further = _spaced([p for p in self._points if p.loss < point.loss] or self._points[-1:])
        # The noises add up, so the goal allows about this much of the loss.
        allowed = point.loss * 10 ** (min(0, trials.headroom(choices, goal)) / 10)
        guess = first_that(range(len(further)), lambda n: further[n].loss <= allowed)
        options = [self._with_floats(choices, other.floats, reason) for other in further]
        found = trials.first_of_ladder(goal, options, guess)
        # Near the ladder's end, what keeps the goal away may be the weights.
        is_late = further[found].time > (point.time + further[-1].time) / 2 or found + 1 == len(
            further
        )
        with_margin = goal.shifted(thresholds.NEAR_BEST_DB)
        if is_late and not trials.meets(options[-1], with_margin):
            choices = self._raise_weights(choices, options[-1], with_margin)
            options = [self._with_floats(choices, other.floats, reason) for other in further]
            best = trials.headroom(options[-1], goal)
            if best < (0 if goal.is_required else thresholds.NEAR_BEST_DB):
                limit = "float" if goal.is_required else "float, within the size limit,"
                reason = f"raised to float to come near {goal}"
                most = f"even {limit} gives {trials.standing(options[-1], goal)}"
                trials.record(f"reach {goal}", False, most)
                goal = goal.shifted(best - thresholds.NEAR_BEST_DB)
                if trials.meets(choices, goal):
                    return choices
                options = [self._with_floats(choices, other.floats, reason) for other in further]
            found = trials.first_of_ladder(goal, options, guess)
        tie = sum(p.time <= further[found].time * thresholds.TIMING_NOISE for p in further) - 1
        is_open = tie > found and not goal.is_required
        if is_open and not self.quantizer.target.float_is_costly:
            gain = trials.gain(options[tie], options[found]).db
            if gain >= thresholds.WORTH_A_TIE_DB and trials.meets(options[tie], goal):
                found = tie
        cost = f"the cheapest set to reach {goal}; "
        cost += f"predicted to take {further[found].time / point.time:.2f} of the time"
        score = trials.score(options[found], trials.all)
        trials.record(f"float for {len(further[found].floats)} node(s)", True, cost, score)
        return options[found]

    def ladder(self, choices: Choices, reason: str) -> list[Choices]:
        """Return the choices with more and more nodes in float, each more accurate and slower."""
        loss = self._point(choices).loss
        further = [other for other in self._points if other.loss < loss]
        return [self._with_floats(choices, other.floats, reason) for other in further]

    def in_float(self, choices: Choices, reason: str) -> Choices:
        return self._with_floats(choices.but(integer_scores=[]), self._movable, reason)

    def weights_by_worth(
        self, ceiling: Choices, room: float, exempt: Collection[str] = ()
    ) -> list[str]:
        """List the layers that compute in float, by loss per weight, up to `room` weights.

        Those that are `exempt` take none of the room.
        """
        losses, layers, allowed = weight_losses(self.trials, ceiling), self.quantizer.layers, []
        nodes = self.quantizer.place(ceiling)
        sizes = {name: layers[name].weight.size for name in losses if not nodes[name].is_integer}
        for name in sorted(sizes, key=lambda name: -losses[name] / sizes[name]):
            if name in exempt:
                allowed.append(name)
            elif sizes[name] <= room:
                allowed.append(name)
                room -= sizes[name]
        return allowed

    def _raise_weights(self, choices: Choices, ceiling: Choices, goal: Goal) -> Choices:
        """Keep in float32 the weights with the most loss per byte, where 8 bits miss the goal."""
        trials, plan = self.trials, self.quantizer.place(ceiling)
        rounded = sum(
            layer.weight.size
            for name, layer in self.quantizer.layers.items()
            if plan[name].precision not in FLOAT_PRECISIONS and name not in self.forced
        )
        # An 8-bit weight takes 0.25 of its float size, and raising it adds the other 0.75.
        spare = rounded * (thresholds.MAX_SIZE_RATIO - 0.25) / 0.75
        room = min(math.inf if goal.is_required else spare, trials.spare_bytes(choices) / 3)
        front_end = set() if trials.task.max_bytes else before_a_log(self.quantizer.model)
        allowed = self.weights_by_worth(ceiling, room, front_end)

        def first(count: int) -> list[str]:
            """A front end goes as a whole: what half of it leaks depends too much on the data."""
            names = allowed[:count]
            rest = [name for name in allowed[count:] if name in front_end]
            return names if front_end.isdisjoint(names) else names + rest

        def raised(base: Choices, count: int) -> Choices:
            return with_float_weights(base, first(count))

        if (best := trials.headroom(raised(ceiling, len(allowed)), goal)) < 0:
            goal = goal.shifted(best - thresholds.NEAR_BEST_WEIGHTS_DB)
        count = trials.first_to_reach(goal, range(len(allowed) + 1), partial(raised, ceiling))
        if count:
            reason = f"with 8-bit weights everywhere, {trials.standing(ceiling, goal)} is the most"
            trials.record(f"float32 weights for {len(first(count))} layer(s)", True, reason)
        return raised(choices, count)

    def predicted_time(self, choices: Choices) -> float:
        return self._rough.point(self._floats(choices)).time

    def _point(self, choices: Choices) -> Point:
        return self._frontier.point(self._floats(choices))

    def _floats(self, choices: Choices) -> frozenset[str]:
        return self._movable.intersection(choices.nodes)

    def _with_floats(self, choices: Choices, floats: Collection[str], reason: str) -> Choices:
        layers, chains = self.quantizer.layers, self.quantizer.chains
        operator = NodeChoice(precision="float32", reason=reason)
        layer = operator.but(precision="int8_weights")
        nodes = {name: layer if name in layers else operator for name in sorted(floats)}
        nodes |= choices.nodes
        equalized = {
            tensor: factors
            for tensor, factors in choices.equalized.items()
            if self.equalizations[tensor].weights_need_it
            or any(c.name not in nodes for c in chains[tensor].layers)
        }
        per_row = [name for name in choices.per_row if name not in nodes]
        return choices.but(nodes=nodes, equalized=equalized, per_row=per_row)


def _spaced(points: Sequence[Point]) -> list[Point]:
    """Of points whose times no timing could tell apart, keep the last and most accurate."""
    kept, start = list[Point](), -math.inf
    for point in points:
        if point.time < start * thresholds.WORTH_ACCURACY:
            kept.pop()
        else:
            start = point.time
        kept.append(point)
    return kept


def with_float_weights(choices: Choices, layers: Collection[str]) -> Choices:
    choice = NodeChoice(precision="float32", reason="8-bit weights cost too much accuracy here")
    return choices.but(nodes=choices.nodes | dict.fromkeys(layers, choice))
