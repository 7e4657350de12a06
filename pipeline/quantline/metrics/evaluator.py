"""`Evaluator`: runs models in a `Runtime` beside the float one, and scores them with a `Metric`."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from quantline.data.samples import Item, Sample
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


class Inference(NamedTuple):
    item: Item
    expected: Outputs  # the float model's
    actual: Outputs


class Evaluator:
    """Compares candidates with one float model. A candidate of None is that model itself."""

    def __init__(self, runtime: Runtime, reference: Candidate, progress: Progress) -> None:
        self.runtime, self.reference, self.progress = runtime, reference, progress
        self._expected: dict[str, Outputs] = {}  # by the sample's digest
        self._spare_bytes = _REMEMBERED_BYTES
        self._rows: dict[tuple[str, Metric[Any, Any]], dict[str, list[Any]]] = {}
        self._fastest: dict[str | None, float] = {}  # seconds, by key; None is the float model

    def float_outputs(self, samples: Sequence[Sample]) -> list[Outputs]:
        """Run the float model on each sample as a whole, and keep what it gives."""
        whole = [sample.as_whole() for sample in samples]
        found = [batch[0].expected for batch in self._run(None, whole, list, "running in float")]
        self._expected |= {s.digest: o for s, o in zip(samples, found, strict=True) if s.digest}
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

    def latencies(self, candidates: Sequence[Candidate], feed: Feed) -> list[float]:
        """Time the candidates in turns, on one thread each. An adapter's work is not counted."""
        sessions = [self._open(candidate, threads=1) for candidate in candidates]
        feeds = [c.adapter.to_inputs(feed) if c.adapter else feed for c in candidates]
        return self.runtime.latencies(list(zip(sessions, feeds, strict=True)))

    def relative_time(self, key: str) -> float:
        """Return a scored candidate's best time over the float model's.

        Runs overlap, so this is good enough to show, and too rough to steer by.
        """
        return self._fastest[key] / self._fastest[None]

    def _run(
        self,
        candidate: Candidate | None,
        samples: Sequence[Sample],
        reduce: Callable[[list[Inference]], _Found],
        activity: str | None,
    ) -> Iterator[_Found]:
        """Yield what `reduce` makes of each sample, on the thread that ran it."""
        is_known = all(sample.digest in self._expected for sample in samples)
        run_float = None if is_known else self._runner(self.reference, None)
        run_candidate = candidate and self._runner(candidate, candidate.key or "")

        def run(sample: Sample) -> _Found:
            feed = sample.feed()
            if run_float and sample.digest not in self._expected:
                outputs = self._remembered(sample, run_float(feed))
            else:
                outputs = self._expected[sample.digest]
            expected = sample.by_item(feed, outputs)
            actual = sample.by_item(feed, run_candidate(feed)) if run_candidate else expected
            return reduce([Inference(*e, a[1]) for e, a in zip(expected, actual, strict=True)])

        found = ordered_map(run, samples)
        return self.progress.track(found, len(samples), activity) if activity else found

    def _remembered(self, sample: Sample, outputs: Outputs) -> Outputs:
        size = sum(getattr(output, "nbytes", 0) for output in outputs.values())
        if sample.digest and size <= self._spare_bytes:
            self._spare_bytes -= size
            self._expected[sample.digest] = outputs
        return outputs

    def _runner(self, model: Candidate, key: str | None) -> Callable[[Feed], Outputs]:
        session, adapter = self._open(model), model.adapter
        clock = time.thread_time if CORES == WORKERS else time.perf_counter  # one thread a run?

        def run(feed: Feed) -> Outputs:
            start = clock()
            outputs = session.run(adapter.to_inputs(feed) if adapter else feed)
            seconds = max(clock() - start, 1e-9)
            self._fastest[key] = min(seconds, self._fastest.get(key, seconds))
            return adapter.from_outputs(outputs) if adapter else outputs

        return run

    def _open(self, model: Candidate, threads: int | None = None) -> Session:
        return self.runtime.open(
            model.load(),
            model.label,
            threads=threads,
            optimize=model.optimize,
            is_ours=model.is_ours,
        )
