"""Scores and times choices by running the real quantized model, and keeps an account."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from quantline.calibrate.workload import Workload, affordable
from quantline.data.samples import Sample, Split
from quantline.export.qdq import OnnxExporter
from quantline.metrics.evaluator import Candidate, Evaluator
from quantline.metrics.noise import NoiseScore, RelativeNoise
from quantline.metrics.selections import find_selections
from quantline.quantize.plan import Choices, Step
from quantline.quantize.quantizer import Quantizer
from quantline.search import thresholds
from quantline.search.bisection import first_that
from quantline.search.thresholds import Effort

_LOG = logging.getLogger(__name__)


class Gain(NamedTuple):
    db: float
    error: float  # the standard one
    samples: Sequence[Sample]


class Trials:
    """Scores and times candidate choices, and records the steps of the search.

    Techniques fitted to data are judged on `held_out` first. How many layers must go to float
    depends on rare errors, so that is judged on `all`: those, then fit samples within the budget.
    """

    def __init__(
        self, quantizer: Quantizer, split: Split, workload: Workload, effort: Effort
    ) -> None:
        self.quantizer, self.workload, self.effort = quantizer, workload, effort
        self.steps: list[Step] = []
        output_bytes = 4 * sum(workload.size(v.name or "") for v in quantizer.model.graph.outputs)
        least = thresholds.MIN_TRIAL_SAMPLES
        count = min(
            affordable(effort.trial, workload.total, least),
            affordable(thresholds.MAX_TRIAL_OUTPUT_BYTES, output_bytes, least),
            thresholds.MAX_TRIAL_SAMPLES,
        )
        self.held_out = split.choose[:count]
        self.all = [*split.choose, *(split.fit if split.held_out else ())][:count]
        weights = sum(layer.weight.size for layer in quantizer.layers.values())
        values = workload.values * len(split.fit)
        self._may_overfit = values < thresholds.VALUES_PER_WEIGHT * weights
        self._float_model = Candidate(lambda: quantizer.model, "the float model")
        self._evaluator = Evaluator(quantizer.runtime, self._float_model, quantizer.progress)
        self._exporter, self._numbers = OnnxExporter(), dict[str, int]()
        references = self._evaluator.float_outputs(self.all)
        self.noise_metric = RelativeNoise(references, find_selections(quantizer.model))

    def score(self, choices: Choices, samples: Sequence[Sample]) -> NoiseScore:
        """Measure the noise that the choices leave. `samples` is `held_out` or `all`."""
        key = choices.key
        trial = f"trial {self._numbers.setdefault(key, len(self._numbers) + 1)}"
        candidate = self._candidate(choices, key)
        score = self._evaluator.score(candidate, samples, self.noise_metric, trial)
        return replace(score, relative_time=round(self._evaluator.relative_time(key), 3))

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

    def first_to_reach(
        self, aim_db: float, counts: Sequence[int], choices_for: Callable[[int], Choices]
    ) -> int:
        """Bisect for the first count whose choices reach the aim; else return the last."""
        return first_that(counts, lambda count: self.sqnr_db(choices_for(count)) >= aim_db)

    def is_faster(self, choices: Choices, baseline: Choices) -> tuple[bool, str]:
        """Tell whether the choices save more time than timings vary by, and give the reason."""
        slowdown = self.slowdown(choices, baseline)
        return slowdown * thresholds.TIMING_NOISE <= 1, f"{slowdown:.2f} of the time"

    def slowdown(self, choices: Choices, baseline: Choices | None) -> float:
        """Return the choices' latency over the baseline's, or over the float model's."""
        other = self._candidate(baseline) if baseline else self._float_model
        candidates = [self._candidate(choices), other]
        own, others = self._evaluator.latencies(candidates, self.workload.feed)
        return own / others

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

    def withdraw(self, steps: slice, reason: str, choices: Collection[str] | None = None) -> None:
        """Mark the kept steps as undone; with `choices`, only those that set one of them."""
        self.steps[steps] = [
            step.but(kept=False, reason=f"{step.reason}; but {reason}")
            if step.kept and (choices is None or step.choice in choices)
            else step
            for step in self.steps[steps]
        ]

    def _candidate(self, choices: Choices, key: str | None = None) -> Candidate:
        return Candidate(
            lambda: self._exporter.export(self.quantizer.build(choices)).model,
            key=key,
            is_ours=True,
        )
