"""Scores and times choices by running the real quantized model, and keeps an account."""

import logging
import math
import statistics
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from quantline.calibrate.workload import Workload, affordable
from quantline.data.samples import Sample, Split
from quantline.export.qdq import OnnxExporter
from quantline.graph.io import runnable
from quantline.graph.large import is_large
from quantline.metrics.evaluator import Candidate, Evaluator
from quantline.metrics.metric import Metric
from quantline.metrics.noise import NoiseScore, RelativeNoise, felt_noise
from quantline.metrics.selections import find_selections
from quantline.metrics.tasks.decisions import Decisions, Tallies, Tally, felt_by
from quantline.quantize.description import describe_choices
from quantline.quantize.plan import Choices, Step
from quantline.quantize.quantizer import Quantizer
from quantline.search import thresholds
from quantline.search.bisection import first_that
from quantline.search.goal import Goal
from quantline.search.pooling import first_within_budget
from quantline.search.thresholds import Effort

_LOG = logging.getLogger(__name__)
_Result = TypeVar("_Result")


class Gain(NamedTuple):
    db: float
    error: float  # the standard one
    samples: Sequence[Sample]


@dataclass(frozen=True)
class Steering:
    """What the search knows of the user's task and model."""

    decisions: Decisions[Any] | None = None
    labelled: Sequence[Sample] = ()  # of `data_dir`, to count on in place of calibration samples
    original: Candidate | None = None  # the float model that speed-ups refer to
    max_bytes: float | None = None


class Trials:
    """Scores and times candidate choices, and records the steps of the search.

    Techniques fitted to data are judged on `held_out` first. How many layers must go to float
    depends on rare errors, so that is judged on `all`: those, then fit samples within the budget.
    """

    def __init__(
        self, quantizer: Quantizer, split: Split, workload: Workload, effort: Effort, task: Steering
    ) -> None:
        self.quantizer, self.workload, self.effort, self.task = quantizer, workload, effort, task
        self.steps: list[Step] = []
        output_bytes = 4 * sum(workload.size(v.name or "") for v in quantizer.model.graph.outputs)
        pool = [s.as_whole() for s in (*split.choose, *(split.fit if split.held_out else ()))]
        least = thresholds.MIN_TRIAL_SAMPLES
        most = affordable(thresholds.MAX_TRIAL_OUTPUT_BYTES, output_bytes, least)
        most = min(most, thresholds.MAX_TRIAL_SAMPLES)
        count = min(affordable(effort.trial, workload.total, least), most)
        self.held_out, self.all = pool[: min(count, len(split.choose))], pool[:count]
        counted = affordable(thresholds.COUNTING_BUDGET * effort.trial, workload.total, least)
        self._counted = task.labelled or pool[: min(counted, most)]
        weights = sum(layer.weight.size for layer in quantizer.layers.values())
        values = workload.values * len(split.fit)
        self._may_overfit = values < thresholds.VALUES_PER_WEIGHT * weights
        self._float_model = Candidate(lambda: quantizer.model, "the float model")
        self.evaluator = Evaluator(quantizer.runtime, self._float_model, quantizer.progress)
        self._exporter, self._numbers = OnnxExporter(), dict[str, int]()
        self._speedups: dict[str, list[float]] = {}
        self._built: tuple[str, ir.Model] | None = None
        self._tallies = Tallies(task.decisions) if task.decisions else None
        self.counted_candidates: set[str] = set()
        self._make_noise_metrics()

    def _make_noise_metrics(self) -> None:
        references = self.evaluator.float_outputs(self.all)
        selections, task = find_selections(self.quantizer.model), self.task.decisions
        self.noise_metric = self._whole_metric = RelativeNoise(references, selections)
        self.telling = self.all  # for rankings, which may afford only the first few
        if felt := felt_noise(self.all, references, selections, felt_by(task)):
            self.noise_metric, read = felt
            if task and task.is_known:
                sizes = [np.count_nonzero(outputs[task.output]) for outputs in read]
                self.telling = [self.all[n] for n in np.argsort(np.negative(sizes), kind="stable")]

    def score(self, choices: Choices, samples: Sequence[Sample]) -> NoiseScore:
        """Measure the noise that the choices leave. `samples` is `held_out` or `all`."""
        score = self._score(choices, samples, self.noise_metric)
        return replace(score, relative_time=round(self.evaluator.relative_time(choices.key), 3))

    def gain(self, choices: Choices, baseline: Choices) -> Gain:
        """Measure the gain on the held-out samples, or on all if those leave the answer open.

        Where errors are rare and large, a baseline that was lucky would beat every real gain.
        """

        def on(samples: Sequence[Sample]) -> Gain:
            own, other = (self.score(plan, samples) for plan in (choices, baseline))
            return Gain(*own.gain_over(other), samples)

        first = on(self.held_out)
        is_small = abs(first.db) < thresholds.CLEAR_GAIN_ERRORS * first.error
        is_open = is_small and first.error > thresholds.VAGUE_ERROR_DB
        return on(self.all) if is_open and not self._may_overfit else first

    def sqnr_db(self, choices: Choices) -> float:
        return self.score(choices, self.all).sqnr_db

    def headroom(self, choices: Choices, goal: Goal) -> float:
        """Return by how many dB the choices beat the goal. It is negative if they miss it."""
        if goal.plenty_db is None:
            counted = self._counted_headroom(choices, goal)  # first, as its runs serve both
            if counted is None:  # the samples hold no decisions
                counted = self.sqnr_db(choices) - thresholds.DEFAULT_AIM_DB
            return min(counted, self.sqnr_db(choices) - goal.sqnr_db)
        felt = self.sqnr_db(choices) - goal.sqnr_db
        whole = self._score(choices, self.all, self._whole_metric).sqnr_db - goal.plenty_db
        if felt < 0 or whole >= 0:
            return min(felt, whole) if whole >= 0 else felt
        counted = self._counted_headroom(choices, goal)
        return min(felt, whole if counted is None else max(whole, counted))

    def meets(self, choices: Choices, goal: Goal) -> bool:
        return self.headroom(choices, goal) >= 0

    def misses(self, choices: Choices, goal: Goal) -> bool:
        """The opposite of `meets`. It runs only the held-out samples if they leave no doubt."""
        if goal.plenty_db is not None or not goal.limits:
            wanted = {self._whole_metric: goal.plenty_db or -math.inf}
            wanted[self.noise_metric] = max(goal.sqnr_db, wanted.get(self.noise_metric, -math.inf))
            spare = (
                self._score(choices, self.held_out, m).sqnr_db - db for m, db in wanted.items()
            )
            if min(spare) >= thresholds.CLEARLY_ABOVE_AIM_DB:
                return False
        return not self.meets(choices, goal)

    def standing(self, choices: Choices, goal: Goal) -> str:
        """Say how accurate the choices are, in the terms of the goal."""
        if goal.plenty_db is None and goal.limits:
            limit = goal.limits[0]
            if found := limit.estimate(self._tally(choices)):
                return f"about {replace(limit, most=found.value)}"
        return f"{self.sqnr_db(choices):.1f} dB"

    def first_to_reach(
        self, goal: Goal, counts: Sequence[int], choices_for: Callable[[int], Choices]
    ) -> int:
        """Bisect for the first count whose choices meet the goal; else return the last."""
        return first_that(counts, lambda count: self.meets(choices_for(count), goal))

    def first_of_ladder(self, goal: Goal, plans: Sequence[Choices]) -> int:
        """The same for plans that differ little, and whose estimates can therefore be pooled."""
        if not goal.is_budget_on_decisions or self.task.labelled:
            return self.first_to_reach(goal, range(len(plans)), plans.__getitem__)

        def typical_db(index: int) -> float:
            return self.score(plans[index], self._counted).mean_db

        found = first_within_budget(len(plans), lambda n: self.headroom(plans[n], goal), typical_db)
        rest = range(found, len(plans))  # the goal's SQNR is measured, so it gets no such leeway
        return next((n for n in rest if self.sqnr_db(plans[n]) >= goal.sqnr_db), rest[-1])

    def is_faster(self, choices: Choices, baseline: Choices) -> tuple[bool, str]:
        """Tell whether the choices save more time than timings vary by, and give the reason."""
        slowdown = self.slowdown(choices, baseline)
        if 1 / thresholds.TIMING_NOISE < slowdown < 1:  # the noise may hide a real gain
            slowdown = self.median_slowdown(choices, baseline, slowdown)
        return slowdown * thresholds.TIMING_NOISE <= 1, f"{slowdown:.2f} of the time"

    def median_slowdown(self, choices: Choices, baseline: Choices, *known: float) -> float:
        """Return the median of several timings, of which some may be `known` already."""
        missing = range(thresholds.MOST_TIMINGS - len(known))
        return statistics.median([*known, *(self.slowdown(choices, baseline) for _ in missing)])

    def slowdown(self, choices: Choices, baseline: Choices | None) -> float:
        """Return the choices' latency over the baseline's, or over the cleaned float model's."""
        return self._time_over(choices, self.candidate(baseline) if baseline else self._float_model)

    def speedup(self, choices: Choices) -> float:
        """Return how many times as fast as the user's own model the choices are."""
        return statistics.median(self._speedups.get(choices.key) or self._time_again(choices))

    def has_speedup(self, choices: Choices, wanted: float) -> bool:
        """Tell whether they are so fast. A close call is timed again, as one timing may be luck."""
        while abs(math.log(self.speedup(choices) / wanted)) < thresholds.CLOSE_TIMING:
            if len(self._speedups[choices.key]) >= thresholds.MOST_TIMINGS:
                break
            self._time_again(choices)
        return self.speedup(choices) >= wanted

    def integer_share(self, choices: Choices) -> float:
        nodes, macs = self.quantizer.place(choices), self.workload.macs
        in_integers = sum(count for name, count in macs.items() if nodes[name].is_integer)
        return in_integers / (sum(macs.values()) or 1)

    def estimated_cost(self, choices: Choices) -> float:
        """Rate the time on a target that cannot be timed, where 8 bits throughout take 1."""
        nodes, macs = self.quantizer.place(choices), self.workload.macs
        in_float = thresholds.ESTIMATED_INT8_SPEEDUP
        rate = {"int8": 1, "dynamic": 1, "int16": 2}
        work = sum(n * rate.get(nodes[name].precision, in_float) for name, n in macs.items())
        return work / (sum(macs.values()) or 1)

    def described(self, choices: Choices) -> str:
        return describe_choices(choices, self.quantizer.place(choices), self.quantizer.layers)

    def size_bytes(self, choices: Choices) -> int:
        """Return the size of the model's file, without its metadata."""
        content = runnable(self.model_of(choices))
        if isinstance(content, bytes):
            return len(content)
        return len(content.graph) + sum(weight.nbytes for weight in content.weights.values())

    def spare_bytes(self, choices: Choices) -> float:
        limit = self.task.max_bytes
        if limit is None:
            return math.inf
        return limit - thresholds.SIZE_MARGIN_BYTES - self.size_bytes(choices)

    def record(
        self,
        name: str,
        kept: bool,
        reason: str,
        score: NoiseScore | None = None,
        choice: str = "nodes",
    ) -> None:
        step = Step(name=name, kept=kept, reason=reason, choice=choice)
        if score is not None:
            step = step.but(sqnr_db=round(score.sqnr_db, 2), relative_time=score.relative_time)
        self.steps.append(step)
        _LOG.info("%s %s: %s; %s dB", "Kept" if kept else "Dropped", name, reason, step.sqnr_db)

    def offer(self, choices: Choices, instead_of: Choices) -> None:
        """Record more accurate choices that the user may prefer, with the key that gives them."""
        score, now_db = self.score(choices, self.all), self.sqnr_db(instead_of)
        reason = (
            f"{score.sqnr_db:.1f} dB in place of {now_db:.1f} dB on the search's samples, but "
            f"{self.integer_share(choices):.0%} of the work on the accelerator in place of "
            f"{self.integer_share(instead_of):.0%}"
        )
        self.record(self.described(choices), False, reason, score)
        least_db = math.floor(2 * (score.sqnr_db - thresholds.LIMIT_MARGIN_DB)) / 2
        self.steps[-1] = self.steps[-1].but(offer=f"min_sqnr_db: {least_db:g}")

    def withdraw(self, steps: slice, reason: str, choices: Collection[str] | None = None) -> None:
        """Mark the kept steps as undone; with `choices`, only those that set one of them."""
        self.steps[steps] = [
            step.but(kept=False, reason=f"{step.reason}; but {reason}")
            if step.kept and (choices is None or step.choice in choices)
            else step
            for step in self.steps[steps]
        ]

    def candidate(self, choices: Choices) -> Candidate:
        return Candidate(lambda: self.model_of(choices), key=choices.key, is_ours=True)

    def model_of(self, choices: Choices) -> ir.Model:
        """Build the model. The last one is kept, as it is often scored and then timed."""
        if self._built is None or self._built[0] != choices.key:
            self._built = None
            model = self._exporter.export(self.quantizer.build(choices)).model
            if is_large(self.quantizer.model):
                return model
            self._built = choices.key, model
        return self._built[1]

    def _time_again(self, choices: Choices) -> list[float]:
        found = self._speedups.setdefault(choices.key, [])
        found.append(1 / self._time_over(choices, self.task.original or self._float_model))
        return found

    def _time_over(self, choices: Choices, other: Candidate) -> float:
        own, others = self.evaluator.latencies([self.candidate(choices), other], self.workload.feed)
        return own / others

    def _score(
        self, choices: Choices, samples: Sequence[Sample], metric: Metric[Any, _Result]
    ) -> _Result:
        trial = f"trial {self._numbers.setdefault(choices.key, len(self._numbers) + 1)}"
        noises = dict.fromkeys((self.noise_metric, self._whole_metric))
        also = [
            other for other in noises if other is not metric and samples is not self.task.labelled
        ]
        return self.evaluator.score(self.candidate(choices), samples, metric, trial, also)

    def _tally(self, choices: Choices) -> list[Tally]:
        assert self._tallies is not None
        self.counted_candidates.add(choices.key)
        return self._score(choices, self._counted, self._tallies)

    def _counted_headroom(self, choices: Choices, goal: Goal) -> float | None:
        if not goal.limits:
            return math.inf
        tallies = self._tally(choices)
        found = [limit.headroom_db(tallies) for limit in goal.limits]
        if (least := min((db for db in found if db is not None), default=None)) is None:
            return None
        if self.task.labelled:
            return least
        # Ranges and weights were fitted to most of these samples, so new ones have more noise.
        held_out, counted = (self.score(choices, s).mean_db for s in (self.held_out, self._counted))
        return least - min(max(0, counted - held_out), thresholds.MAX_OVERFIT_DB)
