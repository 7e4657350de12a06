"""Sensitivity: the output error that one change causes on its own, in an otherwise float model."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from itertools import compress

import numpy as np
import onnx_ir as ir

from quantline.data.samples import Sample
from quantline.files import digest
from quantline.metrics.noise import RelativeNoise
from quantline.parallel import ordered_map
from quantline.progress import Progress
from quantline.runtime.protocol import Runtime
from quantline.search.changes import Change, SegmentRunner
from quantline.signature import Array

_TASK = "measuring sensitivity"
_LEAST_WORST = 8  # changes that are measured on further samples


class Sensitivity:
    """Measures some changes to a model, alone or in groups, which are given by position.

    `known` holds earlier results, as rows of a `NoiseScore`, and takes the new ones.
    """

    def __init__(
        self,
        runtime: Runtime,
        model: ir.Model,
        changes: Sequence[Change],
        metric: RelativeNoise,
        progress: Progress,
        known: dict[str, Array] | None = None,
    ) -> None:
        self.changes, self._progress = changes, progress
        self._known = {} if known is None else known
        self._runner = SegmentRunner(runtime, model, changes, metric)

    def noises(self, groups: Sequence[Sequence[int]], sample: Sample) -> Iterator[Array]:
        """Yield the outputs' noise with each group's changes made at once."""
        members = [[self.changes[index] for index in group] for group in groups]
        keys = [_key(sample, changes) for changes in members]
        is_new = [key not in self._known for key in keys]
        new = list(compress(members, is_new))
        measured = ordered_map(self._runner.on(sample), new) if new else iter(())
        for key, must_run in zip(keys, is_new, strict=True):
            noise = next(measured) if must_run else self._known[key]
            if key:
                self._known[key] = noise
            yield noise

    def each(
        self,
        indices: Sequence[int],
        samples: Sequence[Sample],
        loss_of: Callable[[Array], float] = np.mean,
    ) -> Array:
        """Return the loss of each change on each sample: [changes, samples]."""
        alone = [[index] for index in indices]
        losses = (loss_of(noise) for sample in samples for noise in self.noises(alone, sample))
        found = self._progress.track(losses, len(alone) * len(samples), _TASK)
        return np.reshape(list(found), (len(samples), len(alone))).T

    def ranked(self, samples: Sequence[Sample], runs: int) -> Array:
        """Estimate each change's loss within so many runs. Most go to the largest losses."""
        count = len(self.changes)
        if count > runs:
            return self._in_groups(samples[0], runs)
        first = samples[: max(1, runs // 2 // count)]
        losses = self.each(range(count), first)
        found = typical_loss(losses)
        worst = np.argsort(-found, kind="stable")[: max(_LEAST_WORST, count // 4)]
        if more := samples[len(first) :][: (runs - losses.size) // len(worst)]:
            closer = typical_loss(np.hstack([losses[worst], self.each(worst.tolist(), more)]))
            found *= closer.sum() / (found[worst].sum() or 1)  # these samples may be harder
            found[worst] = closer
        return found

    def _in_groups(self, sample: Sample, runs: int) -> Array:
        """Independent noises add up, so a group's members can share its loss.

        The coarsest roundings are measured alone, and the others with their neighbours. Half of the
        runs go to halving the worst group again and again, which singles out what dominates.
        """
        keys = [_key(sample, [change], "coarseness") for change in self.changes]
        if not all(key in self._known for key in keys):
            guess = self._runner.coarseness(sample, self.changes)
            self._known |= {key: np.array(one) for key, one in zip(keys, guess, strict=True) if key}
        else:
            guess = np.array([self._known[key] for key in keys])
        coarsest = np.argsort(-guess, kind="stable")[: runs // 6]
        others = np.setdiff1d(np.arange(guess.size), coarsest)
        losses, worst_first = np.zeros(guess.size), list[tuple[float, list[int]]]()

        def measure(parts: Sequence[Array]) -> Iterator[None]:
            groups = [part.tolist() for part in parts]
            for group, noise in zip(groups, self.noises(groups, sample), strict=True):
                shares = np.sqrt(guess[group])  # a guess deserves only so much trust
                losses[group] = noise.mean() * shares / shares.sum()
                if len(group) > 1:
                    heapq.heappush(worst_first, (-noise.mean(), group))
                yield

        def all_runs() -> Iterator[None]:
            yield from measure([*coarsest[:, None], *np.array_split(others, runs // 3)])
            for _ in range(runs // 4):
                if worst_first:
                    yield from measure(np.array_split(heapq.heappop(worst_first)[1], 2))

        list(self._progress.track(all_runs(), runs, _TASK))
        return losses


def _key(sample: Sample, changes: Sequence[Change], *more: str) -> str:
    keys = [change.key for change in changes]
    return digest(sample.digest, keys, more)[:32] if sample.digest and all(keys) else ""


def typical_loss(losses: Array) -> Array:
    """Average over the samples. One on which the model reacts to any change counts as typical."""
    totals = losses.sum(axis=0) + 1e-30
    return np.asarray((losses * np.minimum(1, np.median(totals) / totals)).mean(axis=1))
