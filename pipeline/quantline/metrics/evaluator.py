"""`Evaluator`: runs models in a `Runtime` beside the float one, and scores them with a `Metric`."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from quantline.data.samples import Item, Sample
from quantline.errors import RuntimeRefusal
from quantline.metrics.latency import Timing
from quantline.metrics.metric import Metric, Result, Row
from quantline.parallel import CORES, WORKERS, ordered_map
from quantline.progress import Progress
from quantline.runtime.adapters import Adapter
from quantline.runtime.protocol import Loadable, Runtime, Session
from quantline.signature import Feed, Outputs

_Found = TypeVar("_Found")
_REMEMBERED_BYTES = 2**26  # of float outputs that nobody has asked to keep


@dataclass(frozen=True, eq=False)
class Candidate:
    """A model to run. It is loaded only when a result is needed that is not remembered."""

    load: Callable[[], Loadable]
    label: str = "the quantized model"
    key: str | None = None  # scores are remembered under it, if it has one
    is_ours: bool = False
    optimize: bool = True
    adapter: Adapter | None = None  # if its inputs or outputs differ from the float model's
    runtime: Runtime | None = None  # if it is not the evaluator's
    session: Callable[[], Session] | None = None  # if no `Runtime` opens it


class Inference(NamedTuple):
    item: Item
    expected: Outputs  # the float model's
    actual: Outputs


@dataclass
class _Opened:
    candidate: Candidate
    threads: int
    session: Session
    outputs: dict[str, Outputs] = field(default_factory=dict)  # by the sample's digest
    spare_bytes: int = _REMEMBERED_BYTES

    def serves(self, other: Candidate, threads: int) -> bool:
        own = self.candidate
        is_same = own.load is other.load or (own.key is not None and own.key == other.key)
        is_same &= (own.runtime and own.runtime.name) == (other.runtime and other.runtime.name)
        return is_same and (own.optimize, self.threads) == (other.optimize, threads)


class Evaluator:
    """Compares candidates with one float model. A candidate of None is that model itself.

    The last `open_models` stay open with their outputs, as one is often scored and then timed.
    """

    def __init__(
        self, runtime: Runtime, reference: Candidate, progress: Progress, open_models: int = 0
    ) -> None:
        self._open_models, self._opened = open_models, list[_Opened]()
        self.runtime, self.reference, self.progress = runtime, reference, progress
        self.expected: dict[str, Outputs] = {}  # the float model's, by the sample's digest
        self._spare_bytes = _REMEMBERED_BYTES
        self._rows: dict[tuple[str, Metric[Any, Any]], dict[str, list[Any]]] = {}
        self._fastest: dict[str | None, float] = {}  # seconds, by key; None is the float model

    def float_outputs(self, samples: Sequence[Sample]) -> list[Outputs]:
        """Run the float model on each sample as a whole, and keep what it gives."""
        whole = [sample.as_whole() for sample in samples]
        found = [batch[0].expected for batch in self._run(None, whole, list, "running in float")]
        self.expected |= {s.digest: o for s, o in zip(samples, found, strict=True) if s.digest}
        return found

    def infer(self, candidate: Candidate | None, samples: Sequence[Sample]) -> Iterator[Inference]:
        """Yield both models' outputs for each item, in order."""
        return chain.from_iterable(self._run(candidate, samples, list, None))

    def score(
        self,
        candidate: Candidate | None,
        samples: Sequence[Sample],
        metric: Metric[Row, Result],
        activity: str = "comparing outputs",
        also: Sequence[Metric[Any, Any]] = (),
    ) -> Result:
        """Score the candidate. If it has a key, only the samples that are new to it are run.

        The metrics in `also` then see those runs too, which saves running them again later.
        """
        key = candidate.key if candidate and all(sample.digest for sample in samples) else None
        metrics = [metric, *(also if key else ())]

        def compare(batch: list[Inference]) -> list[list[Any]]:
            return [[one.compare(*inference) for inference in batch] for one in metrics]

        def rows(samples: Sequence[Sample]) -> Iterator[list[list[Any]]]:
            if all(one.is_thread_safe for one in metrics):
                return self._run(candidate, samples, compare, activity)
            return map(compare, self._run(candidate, samples, list, activity))

        if not key:
            return metric.summarize(row for found in rows(samples) for row in found[0])
        known = [self._rows.setdefault((key, one), {}) for one in metrics]
        if missing := [sample for sample in samples if sample.digest not in known[0]]:
            for sample, found in zip(missing, rows(missing), strict=True):
                for by_sample, own in zip(known, found, strict=True):
                    by_sample[sample.digest] = own
        return metric.summarize(row for sample in samples for row in known[0][sample.digest])

    def timing(self, candidate: Candidate, other: Candidate, feed: Feed) -> Timing:
        """Time the models in turns, on one thread each. An adapter's work is not counted.

        The other model runs in the candidate's runtime, unless that refuses it.
        """

        def opened(model: Candidate) -> tuple[Session, Feed]:
            session = self._open(model, threads=1).session
            return session, model.adapter.to_inputs(feed) if model.adapter else feed

        try:
            baseline = opened(replace(other, runtime=candidate.runtime))
        except RuntimeRefusal:
            baseline = opened(other)
        others, own = (candidate.runtime or self.runtime).latencies([baseline, opened(candidate)])
        return Timing.of(own, others)

    def relative_time(self, key: str) -> float | None:
        """Return a scored candidate's best time over the float model's, if both have run.

        Runs overlap, so this is good enough to show, and too rough to steer by.
        """
        own, in_float = self._fastest.get(key), self._fastest.get(None)
        return own / in_float if own and in_float else None

    def close(self) -> None:
        """Free the open models."""
        self._opened.clear()

    def _run(
        self,
        candidate: Candidate | None,
        samples: Sequence[Sample],
        reduce: Callable[[list[Inference]], _Found],
        activity: str | None,
    ) -> Iterator[_Found]:
        """Yield what `reduce` makes of each sample, on the thread that ran it."""
        is_known = all(sample.digest in self.expected for sample in samples)
        run_float = None if is_known else self._runner(self.reference, None)
        run_candidate = candidate and self._runner(candidate, candidate.key or "")

        def run(sample: Sample) -> _Found:
            feed = sample.feed()
            if run_float and sample.digest not in self.expected:
                outputs = self._remembered(sample, run_float(sample, feed))
            else:
                outputs = self.expected[sample.digest]
            expected = sample.by_item(feed, outputs)
            actual = expected
            if run_candidate:
                actual = sample.by_item(feed, run_candidate(sample, feed))
            return reduce([Inference(*e, a[1]) for e, a in zip(expected, actual, strict=True)])

        found = ordered_map(run, samples)
        return self.progress.track(found, len(samples), activity) if activity else found

    def _remembered(self, sample: Sample, outputs: Outputs) -> Outputs:
        if sample.digest and (size := _bytes_of(outputs)) <= self._spare_bytes:
            self._spare_bytes -= size
            self.expected[sample.digest] = outputs
        return outputs

    def _runner(self, model: Candidate, key: str | None) -> Callable[[Sample, Feed], Outputs]:
        opened, adapter = self._open(model, CORES // WORKERS), model.adapter
        clock = time.thread_time if CORES == WORKERS else time.perf_counter  # one thread a run?

        def run_step(feed: Feed) -> Outputs:
            if adapter is None:
                return opened.session.run(feed)
            return adapter.from_outputs(opened.session.run(adapter.to_inputs(feed)))

        def run(sample: Sample, feed: Feed) -> Outputs:
            if (outputs := opened.outputs.get(sample.digest)) is None:
                start = clock()
                outputs = sample.run(run_step, feed)
                seconds = max(clock() - start, 1e-9)
                self._fastest[key] = min(seconds, self._fastest.get(key, seconds))
                is_wanted = sample.digest and key is not None and self._open_models
                if is_wanted and (size := _bytes_of(outputs)) <= opened.spare_bytes:
                    opened.spare_bytes -= size
                    opened.outputs[sample.digest] = outputs
            return outputs

        return run

    def _open(self, model: Candidate, threads: int) -> _Opened:
        found = next((one for one in self._opened if one.serves(model, threads)), None)
        others = [one for one in self._opened if one is not found]
        self._opened = others = others[max(0, len(others) + 1 - self._open_models) :]
        if found is None and model.session:
            found = _Opened(model, threads, model.session())
        elif found is None:
            session = (model.runtime or self.runtime).open(
                model.load(),
                model.label,
                threads=threads,
                optimize=model.optimize,
                is_ours=model.is_ours,
            )
            found = _Opened(model, threads, session)
        self._opened += [found][: self._open_models]
        return found


def _bytes_of(outputs: Outputs) -> int:
    return sum(getattr(output, "nbytes", 0) for output in outputs.values())
