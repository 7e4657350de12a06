"""Samples that are read on demand, and their split into roles."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

from quantline.data.limits import require_batch
from quantline.data.steps import Frames, RunStep, Stepping
from quantline.errors import QuantlineError
from quantline.files import digest
from quantline.signature import Array, Feed, InputSpec, Outputs, shape_text

# Below this, holding samples back would cost the ranges more than it tells the report.
MIN_FOR_HOLD_OUT, MIN_STREAMS_FOR_HOLD_OUT = 30, 18
_MAX_HELD = 32
_Item = TypeVar("_Item")


class Reader(Protocol):
    """A source of one input's array, in the training form, from the files of one sample."""

    @property
    def spec(self) -> InputSpec: ...

    def read(self, paths: Sequence[Path]) -> Array: ...


Sources = Sequence[tuple[Reader, Sequence[Path]]]


@dataclass(frozen=True)
class Item:
    """What gets a score of its own: one image, sentence or sound, or a tensor for each input."""

    name: str
    paths: tuple[Path, ...]  # the files that it is made from
    text: str | None = None  # the sentence, if it was read from a text file
    # What the model was fed for it, once it has been run.
    feed: Mapping[str, Array] = field(default_factory=dict, compare=False, repr=False)

    @property
    def path(self) -> Path:
        return self.paths[0]


@dataclass(frozen=True)
class Sample:
    """The input of one run, or of a sequence of steps.

    It holds paths only, so memory does not grow with the samples. It has several parts only under
    `input_batch`; they are joined along the first axis.
    """

    parts: Sequence[Sources]
    digest: str = ""  # a hash of its content, if that was read ahead
    items: Sequence[Item] = ()  # of its batch, less any filling; if none, it is scored as a whole
    stepping: Stepping = Stepping()  # noqa: RUF009 (it cannot be changed)

    def by_item(self, feed: Feed, outputs: Outputs) -> list[tuple[Item, Outputs]]:
        """Cut a run's outputs by item. An output whose first axis is not the batch stays whole."""
        if (rows := self._rows) == 1 or not self.items:
            item = self.items[0] if self.items else Item(self.path.name, (self.path,))
            return [(replace(item, feed=feed), outputs)]
        fed = {len(array) for array in feed.values() if array.ndim and len(array) % rows == 0}

        def part(arrays: Outputs, row: int) -> Outputs:
            return arrays | {
                name: np.split(array, rows)[row]
                for name, array in arrays.items()
                if isinstance(array, np.ndarray) and array.ndim and len(array) in fed
            }

        return [
            (replace(item, feed=part(feed, row)), part(outputs, row))
            for row, item in enumerate(self.items)
        ]

    def as_whole(self) -> "Sample":
        """Return the sample with its batch as one item."""
        return replace(self, items=()) if self._rows > 1 else self

    @property
    def _rows(self) -> int:
        return sum(len(part[0][1]) for part in self.parts)

    @property
    def path(self) -> Path:
        return self.parts[0][0][1][0]

    def feed(self) -> Feed:
        """Read the sample as the written models take it."""
        return joined(self._read(InputSpec.for_runtime))

    def original_feeds(self) -> list[Feed]:
        """Read each part of the sample as the user's own model takes it."""
        return self._read(InputSpec.for_original)

    def first_step(self) -> Feed:
        return self.stepping.steps(self.feed())[0]

    def run(self, run: RunStep, feed: Feed | None = None) -> Outputs:
        """Run a written model on the whole sample. `feed` saves reading that again."""
        return self.stepping.run(run, self.stepping.steps(feed or self.feed()))

    def run_original(self, run: RunStep) -> Outputs:
        """Run the user's own model on each part of the sample."""
        return joined([self.run(run, feed) for feed in self.original_feeds()])

    def _read(self, convert: Callable[[InputSpec, Array], Array]) -> list[Feed]:
        def read(reader: Reader, paths: Sequence[Path]) -> Array:
            return self.stepping.converted(reader.read(paths), partial(convert, reader.spec))

        return [{r.spec.name: read(r, paths) for r, paths in part} for part in self.parts]


def joined(parts: Sequence[Feed]) -> Feed:
    if len(parts) == 1:
        return parts[0]
    for name in parts[0]:
        if len(shapes := {shape_text(part[name].shape[1:]) for part in parts}) > 1:
            raise QuantlineError(
                f"input_batch joins samples, but {name!r} differs in size between them: "
                f"{' and '.join(sorted(shapes)[:2])}. Pad them to one size, or remove input_batch."
            )
    return {name: np.concatenate([np.atleast_1d(p[name]) for p in parts]) for name in parts[0]}


@dataclass(frozen=True)
class Split:
    """The samples by role: `fit` sets ranges and weights, `choose` picks among plans.

    `report` does neither. With too few samples for that, all of them serve every role.
    """

    fit: Sequence[Sample]
    choose: Sequence[Sample]
    report: Sequence[Sample]
    held_out: bool
    total: int

    def all(self) -> list[Sample]:
        """Return each sample once, the report's first."""
        return list({s.digest: s for s in (*self.report, *self.choose, *self.fit)}.values())


def split_samples(by_digest: Mapping[str, Sample]) -> Split:
    """Split by content hash, so that neither file names nor order change the result."""
    samples = [by_digest[key] for key in sorted(by_digest)]
    # A stream's many steps settle the ranges early, while its errors come in rare bursts.
    are_streams = isinstance(samples[0].stepping, Frames)
    if len(samples) < (MIN_STREAMS_FOR_HOLD_OUT if are_streams else MIN_FOR_HOLD_OUT):
        return Split(samples, samples, samples, held_out=False, total=len(samples))
    held = min(len(samples) // 6, _MAX_HELD)
    shown = 2 * held if are_streams else held
    report, choose, fit = samples[:shown], samples[shown : shown + held], samples[shown + held :]
    return Split(fit, choose, report, held_out=True, total=len(samples))


def typical_first(split: Split, sizes: Mapping[str, int]) -> Split:
    """Lead each role with a sample of the median size, since models are timed on the first."""

    def led(samples: Sequence[Sample]) -> list[Sample]:
        median = statistics.median_low(sizes[sample.digest] for sample in samples)
        first = next(sample for sample in samples if sizes[sample.digest] == median)
        return [first, *(sample for sample in samples if sample is not first)]

    return replace(split, fit=led(split.fit), choose=led(split.choose), report=led(split.report))


def in_batches(split: Split, size: int) -> Split:
    """Join each role's samples in groups of `size`."""

    def grouped(samples: Sequence[Sample]) -> list[Sample]:
        return [
            Sample(
                [part for s in group for part in s.parts],
                digest([s.digest for s in group]),
                [item for s in group[: len(samples) - n * size] for item in s.items],
                group[0].stepping,
            )
            for n, group in enumerate(batches(samples, size))
        ]

    fit, choose, report = map(grouped, (split.fit, split.choose, split.report))
    return replace(split, fit=fit, choose=choose, report=report)


def batches(items: Sequence[_Item], size: int) -> list[tuple[_Item, ...]]:
    """Group the items by `size`, filling the last batch up from the first items."""
    require_batch(size)
    return [
        tuple(items[(start + offset) % len(items)] for offset in range(size))
        for start in range(0, len(items), size)
    ]
