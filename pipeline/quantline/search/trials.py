"""Scores choices by running the real quantized model, and keeps an account."""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from quantline.calibrate.workload import Workload, affordable
from quantline.data.samples import Sample, Split
from quantline.export.own_operators import with_own_operators
from quantline.export.qdq import OnnxExporter
from quantline.files import digest
from quantline.graph.editing import name_of
from quantline.graph.io import runnable
from quantline.graph.large import is_large, weight_bytes
from quantline.memory import free_graphs, trim_heap
from quantline.metrics.amplification import Estimate
from quantline.metrics.evaluator import Candidate, Evaluator
from quantline.metrics.metric import Metric
from quantline.metrics.noise import NoiseScore, RelativeNoise, felt_noise
from quantline.metrics.selections import find_selections
from quantline.metrics.tasks.decisions import Decisions, Tallies, felt_by
from quantline.quantize.description import describe_choices
from quantline.quantize.plan import Choices, Step
from quantline.quantize.quantizer import Quantizer
from quantline.runtime.protocol import Runtime
from quantline.search import thresholds
from quantline.search.bisection import first_near, first_that
from quantline.search.changes import Change
from quantline.search.float_outputs import keep_outputs, recall_outputs
from quantline.search.goal import Goal, Limit
from quantline.search.pooling import first_within_budget
from quantline.search.sensitivity import Sensitivity
from quantline.search.thresholds import Effort
from quantline.search.timings import Timings
from quantline.signature import Array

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
    key: str = ""  # a hash of the task, without its budgets
    runtime: Runtime | None = None  # that the model is deployed in, if it is not the quantizer's
    has_own_operators: bool = False  # it is deployed as a folder that may use onnxruntime's


class Trials:
    """Scores candidate choices, and records the steps of the search.

    Techniques fitted to data are judged on `held_out` first. How many layers must go to float
    depends on rare errors, so that is judged on `all`: those, then fit samples within the budget.
    """

    def __init__(
        self, quantizer: Quantizer, split: Split, workload: Workload, effort: Effort, task: Steering
    ) -> None:
        self.quantizer, self.workload, self.effort, self.task = quantizer, workload, effort, task
        self.steps: list[Step] = []
        states = {state.output for state in split.fit[0].stepping.states}
        results = (
            name for name in map(name_of, quantizer.model.graph.outputs) if name not in states
        )
        output_bytes = 4 * sum(map(workload.size, results))
        pool = [s.as_whole() for s in (*split.choose, *(split.fit if split.held_out else ()))]
        least = effort.least_samples
        most = affordable(thresholds.MAX_TRIAL_OUTPUT_BYTES, output_bytes, least)
        most = min(most, thresholds.MAX_TRIAL_SAMPLES)
        count = min(affordable(effort.trial, workload.total, least), most)
        self.held_out, self.all = pool[: min(count, len(split.choose))], pool[:count]
        is_heavy = count <= 2 * least and len(self.held_out) > thresholds.FIRST_LOOK
        self.first_look = self.held_out[: thresholds.FIRST_LOOK] if is_heavy else []
        counted = affordable(thresholds.COUNTING_BUDGET * effort.trial, workload.total, least)
        self._counted = task.labelled or pool[: min(counted, most)]
        weights = sum(layer.weight.size for layer in quantizer.layers.values())
        values = workload.values * len(split.fit)
        self.may_overfit = values < thresholds.VALUES_PER_WEIGHT * weights
        cleaned = Candidate(lambda: quantizer.model, "the float model")
        open_models = 0 if is_large(quantizer.model) else 1
        self.evaluator = Evaluator(quantizer.runtime, cleaned, quantizer.progress, open_models)
        original = task.original or cleaned
        self.timings = Timings(
            self.evaluator, quantizer.memo, workload.feed, self.candidate, cleaned, original
        )
        # A result depends on the task, and through the signal's level on these samples.
        self._basis = digest(
            task.key,
            task.runtime and task.runtime.name,
            len(self.all),
            [sample.digest for sample in pool],
        )
        self._sensitivities = dict(quantizer.memo.get((self._basis, "sensitivity")) or {})
        self._exporter, self._numbers = OnnxExporter(), dict[str, int]()
        self._built: tuple[str, ir.Model] | None = None
        self._tallies = Tallies(task.decisions) if task.decisions else None
        self.counted_candidates: set[str] = set()
        self._make_noise_metrics()

    def _make_noise_metrics(self) -> None:
        recall_outputs(self.quantizer.memo, self.evaluator, self.all)
        references = self.evaluator.float_outputs(self.all)
        keep_outputs(self.quantizer.memo, self.evaluator, self.all)
        selections, task = find_selections(self.quantizer.model), self.task.decisions
        self.noise_metric = self._whole_metric = RelativeNoise(references, selections)
        self.telling = self.all  # for rankings, which may afford only the first few
        if felt := felt_noise(self.all, references, selections, felt_by(task)):
            self.noise_metric, read = felt
            if task and task.is_known:
                sizes = [np.count_nonzero(outputs[task.output]) for outputs in read]
                self.telling = [self.all[n] for n in np.argsort(np.negative(sizes), kind="stable")]

    def score(self, choices: Choices, samples: Sequence[Sample]) -> NoiseScore:
        """Measure the noise that the choices leave. `samples` are the first so many of the pool."""
        score, time = self._noise(choices, samples), self.evaluator.relative_time(choices.key)
        return replace(score, relative_time=time and round(time, 3))

    @contextmanager
    def sensitivity(self, model: ir.Model, changes: Sequence[Change]) -> Iterator[Sensitivity]:
        """Measure changes in the block. Those that any run has measured before are not run."""
        quantizer, known = self.quantizer, self._sensitivities
        self.evaluator.close()
        trim_heap()
        count, runtime, progress = len(known), quantizer.runtime, quantizer.progress
        yield Sensitivity(runtime, model, changes, self.noise_metric, progress, known)
        if len(known) > count:
            quantizer.memo.put((self._basis, "sensitivity"), known)

    def gain(self, choices: Choices, baseline: Choices) -> Gain:
        """Measure the gain on the held-out samples, or on all if those leave the answer open.

        Where errors are rare and large, a baseline that was lucky would beat every real gain.
        """

        def on(samples: Sequence[Sample]) -> Gain:
            other, own = (self.score(plan, samples) for plan in (baseline, choices))
            return Gain(*own.gain_over(other), samples)

        if self.first_look:
            look = on(self.first_look)
            if abs(look.db) - thresholds.CLEAR_GAIN_ERRORS * look.error > thresholds.FIRST_LOOK_DB:
                return look
        first = on(self.held_out)
        is_small = abs(first.db) < thresholds.CLEAR_GAIN_ERRORS * first.error
        is_open = is_small and first.error > thresholds.VAGUE_ERROR_DB
        return on(self.all) if is_open and not self.may_overfit else first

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
        whole = self._noise(choices, self.all, whole=True).sqnr_db - goal.plenty_db
        if felt < 0 or whole >= 0:
            return min(felt, whole) if whole >= 0 else felt
        counted = self._counted_headroom(choices, goal)
        return min(felt, whole if counted is None else max(whole, counted))

    def meets(self, choices: Choices, goal: Goal) -> bool:
        """Tell whether there is headroom. No more samples run once the answer is clear."""
        for samples in filter(None, (self.first_look, self.held_out)):
            felt = self._noise(choices, samples).sqnr_db - goal.sqnr_db
            if felt + 10 * math.log10(len(self.all) / len(samples)) < 0:
                return False  # even if the other samples had no error at all
            if goal.plenty_db is not None:
                felt = min(felt, self._noise(choices, samples, whole=True).sqnr_db - goal.plenty_db)
            is_by_sqnr = goal.plenty_db is not None or not goal.limits
            if is_by_sqnr and felt >= thresholds.CLEARLY_ABOVE_AIM_DB:
                return True
        return not self._loses_far_too_many(choices, goal) and self.headroom(choices, goal) >= 0

    def misses(self, choices: Choices, goal: Goal) -> bool:
        return not self.meets(choices, goal)

    def standing(self, choices: Choices, goal: Goal) -> str:
        """Say how accurate the choices are, in the terms of the goal."""
        if goal.plenty_db is None and goal.limits:
            limit = goal.limits[0]
            if found := self._estimate(choices, limit, self._counted):
                return f"about {replace(limit, most=found.value)}"
        return f"{self.sqnr_db(choices):.1f} dB"

    def first_to_reach(
        self, goal: Goal, counts: Sequence[int], choices_for: Callable[[int], Choices]
    ) -> int:
        """Bisect for the first count whose choices meet the goal; else return the last."""
        return first_that(counts, lambda count: self.meets(choices_for(count), goal))

    def first_of_ladder(self, goal: Goal, plans: Sequence[Choices], guess: int) -> int:
        """The same for plans that differ little, and whose estimates can therefore be pooled."""
        if not goal.is_budget_on_decisions or self.task.labelled:
            return first_near(len(plans), guess, lambda n: self.meets(plans[n], goal))

        def typical_db(index: int) -> float:
            return self.score(plans[index], self._counted).mean_db

        found = first_within_budget(len(plans), lambda n: self.headroom(plans[n], goal), typical_db)
        rest = range(found, len(plans))  # the goal's SQNR is measured, so it gets no such leeway
        return next((n for n in rest if self.sqnr_db(plans[n]) >= goal.sqnr_db), rest[-1])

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

    def offer(self, choices: Choices, instead_of: Choices, cost: str | None = None) -> None:
        """Record more accurate choices that the user may prefer, with the key that gives them."""
        score, now_db = self.score(choices, self.all), self.sqnr_db(instead_of)
        cost = cost or (
            f"{self.integer_share(choices):.0%} of the work on the accelerator in place of "
            f"{self.integer_share(instead_of):.0%}"
        )
        gain = f"{score.sqnr_db:.1f} dB in place of {now_db:.1f} dB on the search's samples"
        reason = f"{gain}, but {cost}"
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
        return Candidate(
            lambda: with_own_operators(self.model_of(choices)),
            key=choices.key,
            is_ours=True,
            runtime=self.task.runtime,
        )

    def model_of(self, choices: Choices) -> ir.Model:
        """Build the model. The last one is kept, as it is often scored and then timed."""
        if self._built is None or self._built[0] != choices.key:
            self._built = None
            free_graphs(weight_bytes(self.quantizer.model) // 4)
            model = self._exporter.export(self.quantizer.build(choices)).model
            if is_large(self.quantizer.model):
                return model
            self._built = choices.key, model
        return self._built[1]

    def _noise(
        self, choices: Choices, samples: Sequence[Sample], whole: bool = False
    ) -> NoiseScore:
        """Measure the noise in the values that the task reads, or else in the `whole` outputs."""
        metric = self._whole_metric if whole else self.noise_metric
        key = self._basis, choices.key, len(samples), metric is self._whole_metric
        return NoiseScore(
            self.quantizer.memo.array(key, lambda: self._score(choices, samples, metric).noise)
        )

    def _score(
        self, choices: Choices, samples: Sequence[Sample], metric: Metric[Any, _Result]
    ) -> _Result:
        trial = f"trial {self._numbers.setdefault(choices.key, len(self._numbers) + 1)}"
        noises = dict.fromkeys((self.noise_metric, self._whole_metric))
        also = [
            other for other in noises if other is not metric and samples is not self.task.labelled
        ]
        return self.evaluator.score(self.candidate(choices), samples, metric, trial, also)

    def _loses_far_too_many(self, choices: Choices, goal: Goal) -> bool:
        """Tell whether the samples of a trial show it already, so that no more need be counted."""
        if self.task.labelled or len(self._counted) < 2 * len(self.all) or not goal.limits:
            return False
        if self._noise(choices, self.all, whole=True).sqnr_db >= (goal.plenty_db or math.inf):
            return False
        found = (one.headroom_db(self._estimate(choices, one, self.all)) for one in goal.limits)
        return any(db is not None and db < -thresholds.CLEARLY_ABOVE_AIM_DB for db in found)

    def _estimate(
        self, choices: Choices, limit: Limit, samples: Sequence[Sample]
    ) -> Estimate | None:
        def measure() -> Array:
            assert self._tallies is not None
            memo, counted = self.quantizer.memo, () if self.task.labelled else samples
            recall_outputs(memo, self.evaluator, counted)
            tallies = self._score(choices, samples, self._tallies)
            keep_outputs(memo, self.evaluator, counted)
            return np.array(limit.estimate(tallies) or ())

        self.counted_candidates.add(choices.key)
        key = self._basis, choices.key, len(samples), limit.scores, limit.is_drop
        found = self.quantizer.memo.array(key, measure).tolist()
        return Estimate(*found) if found else None

    def _counted_headroom(self, choices: Choices, goal: Goal) -> float | None:
        if not goal.limits:
            return math.inf
        found = [
            limit.headroom_db(self._estimate(choices, limit, self._counted))
            for limit in goal.limits
        ]
        if (least := min((db for db in found if db is not None), default=None)) is None:
            return None
        if self.task.labelled:
            return least
        # Ranges and weights were fitted to most of these samples, so new ones have more noise.
        held_out, counted = (self.score(choices, s).mean_db for s in (self.held_out, self._counted))
        return least - min(max(0, counted - held_out), thresholds.MAX_OVERFIT_DB)
