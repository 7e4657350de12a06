"""Scores and times choices by running the real quantized model, and keeps an account."""

import logging
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from quantline.calibrate.workload import Workload
from quantline.data.samples import Sample, Split
from quantline.files import digest
from quantline.graph.io import runnable
from quantline.metrics.noise import Objective, Score
from quantline.metrics.selections import find_selections
from quantline.parallel import CORES, WORKERS, ordered_map
from quantline.quantize.plan import Choices, Step
from quantline.quantize.quantizer import Quantizer
from quantline.runtime.onnxruntime import QUANTIZED, Session
from quantline.runtime.timing import median_latencies
from quantline.search.thresholds import Effort, affordable
from quantline.signature import Array

_LOG = logging.getLogger(__name__)
_MIN_SAMPLES, _MAX_SAMPLES = 10, 128
_MAX_OUTPUT_BYTES = 1 << 28  # of float outputs held for comparison
_VAGUE_DB = 0.5  # a standard error
_VALUES_PER_WEIGHT = 10  # with fewer in the fit samples, a technique could overfit them


class Gain(NamedTuple):
    db: float
    error: float  # the standard one
    samples: Sequence[Sample]


class Trials:
    """Techniques fitted to data are judged on `held_out` first. How many layers must go to float
    depends on rare errors, so that is judged on `all`: those, then fit samples within the budget.
    """

    def __init__(
        self, quantizer: Quantizer, split: Split, workload: Workload, effort: Effort
    ) -> None:
        self.quantizer, self.effort = quantizer, effort
        self.steps: list[Step] = []
        self.workload = workload
        output_bytes = 4 * sum(
            self.workload.size(v.name or "") for v in quantizer.model.graph.outputs
        )
        count = min(
            affordable(effort.trial, self.workload.total, _MIN_SAMPLES),
            affordable(_MAX_OUTPUT_BYTES, output_bytes, _MIN_SAMPLES),
            _MAX_SAMPLES,
        )
        self.held_out = split.choose[:count]
        self.all = [*split.choose, *(split.fit if split.held_out else ())][:count]
        weights = sum(layer.weight.size for layer in quantizer.layers.values())
        self._may_overfit = workload.values * len(split.fit) < _VALUES_PER_WEIGHT * weights
        session = Session(runnable(quantizer.model), "the float model")
        self._seconds: dict[str | None, list[float]] = defaultdict(list)  # None is the float model
        outputs = ordered_map(lambda sample: self._timed_run(session, sample, None), self.all)
        self._references = list(
            quantizer.progress.track(outputs, len(self.all), "running in float")
        )
        self.objective = Objective(self._references, find_selections(quantizer.model))
        self._noise: dict[str, list[Array]] = {}

    def score(self, choices: Choices, samples: Sequence[Sample]) -> Score:
        """`samples` is `held_out` or `all`; the first is a prefix of the second."""
        key = digest(choices.model_dump())
        rows = self._noise.setdefault(key, [])
        if len(rows) < len(samples):
            session = self._open(choices)

            def noise(index: int) -> Array:
                outputs = self._timed_run(session, samples[index], key)
                return self.objective.noise(self._references[index], outputs)

            missing = range(len(rows), len(samples))
            found = ordered_map(noise, missing)
            rows += self.quantizer.progress.track(found, len(missing), f"trial {len(self._noise)}")
        own, plain = (min(self._seconds[k]) for k in (key, None))
        return Score(np.array(rows[: len(samples)]), round(own / plain, 3))

    def gain(self, choices: Choices, baseline: Choices) -> Gain:
        """On the held-out samples, or on all if those leave the answer open. Where errors are rare
        and large, a baseline that was lucky on a few samples would beat every real gain."""

        def on(samples: Sequence[Sample]) -> Gain:
            own, other = (self.score(plan, samples) for plan in (choices, baseline))
            return Gain(*own.gain_over(other), samples)

        first = on(self.held_out)
        is_open = first.error > _VAGUE_DB and abs(first.db) < 3 * first.error
        return on(self.all) if is_open and not self._may_overfit else first

    def sqnr_db(self, choices: Choices) -> float:
        return self.score(choices, self.all).sqnr_db

    def slowdown(self, choices: Choices, baseline: Choices | None) -> float:
        """Its latency over the baseline's, or over the float model's."""
        other = self._open(baseline, 1) if baseline else None
        other = other or Session(runnable(self.quantizer.model), "the float model", threads=1)
        feed = self.workload.feed
        own, others = median_latencies([(self._open(choices, 1), feed), (other, feed)])
        return own / others

    def record(
        self, name: str, kept: bool, reason: str, score: Score | None = None, choice: str = "nodes"
    ) -> None:
        sqnr_db = None if score is None else round(score.sqnr_db, 2)
        relative_time = None if score is None else score.relative_time
        self.steps.append(
            Step(
                name=name,
                kept=kept,
                reason=reason,
                sqnr_db=sqnr_db,
                relative_time=relative_time,
                choice=choice,
            )
        )
        _LOG.info("%s %s: %s; %s dB", "Kept" if kept else "Dropped", name, reason, sqnr_db)

    def withdraw(self, steps: slice, reason: str, choices: Collection[str] | None = None) -> None:
        """Marks the kept steps as undone; with `choices`, only those that set one of them."""
        self.steps[steps] = [
            step.model_copy(update={"kept": False, "reason": f"{step.reason}; but {reason}"})
            if step.kept and (choices is None or step.choice in choices)
            else step
            for step in self.steps[steps]
        ]

    def _timed_run(self, session: Session, sample: Sample, key: str | None) -> dict[str, Array]:
        """These times are only shown. They are too rough to steer by, as runs overlap."""
        clock = time.thread_time if CORES == WORKERS else time.perf_counter  # one thread a run?
        feed, start = sample.feed(), clock()
        outputs = session.run(feed)
        self._seconds[key].append(max(clock() - start, 1e-9))
        return outputs

    def _open(self, choices: Choices, threads: int | None = None) -> Session:
        content = runnable(self.quantizer.build(choices)[1].model)
        return Session(content, QUANTIZED, threads=threads)
