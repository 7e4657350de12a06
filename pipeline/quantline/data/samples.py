"""Samples that are read on demand, and their split into roles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from quantline.signature import Array, Feed, InputSpec

# Below this, holding samples back would cost the ranges more than it tells the report.
MIN_FOR_HOLD_OUT = 30
_MAX_HELD = 32


class Reader(Protocol):
    """Makes one input's array, in the training form, from the files of one sample."""

    @property
    def spec(self) -> InputSpec: ...

    def read(self, paths: Sequence[Path]) -> Array: ...


@dataclass(frozen=True)
class Sample:
    """Holds paths only, so memory does not grow with the number of samples."""

    sources: Sequence[tuple[Reader, Sequence[Path]]]
    digest: str

    @property
    def path(self) -> Path:
        return self.sources[0][1][0]

    def feed(self) -> Feed:
        """The inputs of the written models."""
        return {r.spec.name: r.spec.for_runtime(r.read(paths)) for r, paths in self.sources}

    def original_feed(self) -> Feed:
        """The inputs of the user's own model."""
        return {r.spec.name: r.spec.for_original(r.read(paths)) for r, paths in self.sources}


@dataclass(frozen=True)
class Split:
    """`fit` sets ranges and weights, `choose` picks among plans, and `report` does neither.

    With too few samples for that, all of them serve every role.
    """

    fit: Sequence[Sample]
    choose: Sequence[Sample]
    report: Sequence[Sample]
    held_out: bool
    total: int


def split_samples(by_digest: Mapping[str, Sample]) -> Split:
    """Split by content hash, so that neither file names nor order change the result."""
    samples = [by_digest[key] for key in sorted(by_digest)]
    if len(samples) < MIN_FOR_HOLD_OUT:
        return Split(samples, samples, samples, held_out=False, total=len(samples))
    held = min(len(samples) // 6, _MAX_HELD)
    report, choose, fit = samples[:held], samples[held : 2 * held], samples[2 * held :]
    return Split(fit, choose, report, held_out=True, total=len(samples))
