"""A sample as a sequence of steps, on which a model runs with its own state fed back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantline.errors import QuantlineError
from quantline.files import digest
from quantline.signature import Array, Feed, Outputs, shape_text

RunStep = Callable[[Feed], Outputs]
_DECODED_TOKENS = 8  # of a text; each takes about as long as all before them do together


@dataclass(frozen=True)
class State:
    """An output, and the input that takes it on the next step."""

    output: str
    input: str | None = None  # None if the samples give that input, or the model has none
    dtype: np.dtype[Any] = np.dtype(np.float32)  # noqa: RUF009 (it cannot be changed)
    shape: tuple[int | None, ...] = ()  # before the first step; None is the batch, and 0 grows
    batch_from: tuple[str, int] | None = None  # an input, and its batch axis if not the first

    def empty(self, step: Feed) -> Array:
        """Return the zeros that go with a sequence's first step."""
        batch = next((len(array) for array in step.values() if array.ndim > 1), 1)
        if self.batch_from:
            batch = step[self.batch_from[0]].shape[self.batch_from[1]]
        return np.zeros([batch if size is None else size for size in self.shape], self.dtype)

    @property
    def accumulates(self) -> bool:
        """Whether each step rewrites it, so that errors pile up. A cache only gets longer."""
        return self.input is not None and 0 not in self.shape


@dataclass(frozen=True)
class Stepping:
    """How a sample is run. This one takes it as a single step."""

    states: tuple[State, ...] = ()
    unit, is_sequence = "step", False

    @property
    def digest_suffix(self) -> str:
        """Tells a sample's ways of running apart, yet leaves its place in the split to its data."""
        return "" if self == Stepping() else digest(repr(self))

    def steps(self, feed: Feed) -> list[Feed]:
        """Cut a sample into its steps. The first also holds the empty state."""
        first, *others = self._cut(feed)
        empty = {state.input: state.empty(first) for state in self.states if state.input}
        return [first | empty, *others]

    def play(self, run: RunStep, steps: Sequence[Feed]) -> Iterator[tuple[Feed, Outputs]]:
        """Yield what the model was fed in each step, and what it gave."""
        carried: Feed = {}
        for step in steps:
            outputs = run(fed := step | carried)
            carried = {state.input: outputs[state.output] for state in self.states if state.input}
            yield fed, outputs

    def run(self, run: RunStep, steps: Sequence[Feed]) -> Outputs:
        """Return the outputs of all steps, less the state, which counts only by its effect."""
        hidden = {state.output for state in self.states}
        found = [
            {name: output for name, output in outputs.items() if name not in hidden}
            for _, outputs in self.play(run, steps)
        ]
        return {name: self._joined(name, [one[name] for one in found]) for name in found[0]}

    def length(self, feed: Feed) -> int:
        """Count the sample's `unit`s."""
        return 1

    def converted(self, array: Array, convert: Callable[[Array], Array]) -> Array:
        """Apply to one input's array what takes that of a single step."""
        return convert(array)

    @staticmethod
    def step_axis(output: Array) -> int:
        """Steps count as items of a batch, but in [1, positions, width] as further positions."""
        return int(output.ndim == 3 and len(output) == 1)

    def _cut(self, feed: Feed) -> list[Feed]:
        return [feed]

    def _joined(self, name: str, parts: Sequence[Array]) -> Array:
        if len(parts) == 1 or not isinstance(parts[0], np.ndarray):
            return parts[-1]
        try:
            return np.concatenate(list(map(np.atleast_1d, parts)), self.step_axis(parts[0]))
        except ValueError as error:
            raise QuantlineError(
                f"The output {name!r} is {shape_text(parts[0].shape)} in the first step and "
                f"{shape_text(parts[-1].shape)} in the last. If the next step takes it, add it to "
                "the key state; otherwise cut it off with output_nodes."
            ) from error


@dataclass(frozen=True)
class Frames(Stepping):
    """Each input's steps lie along a first axis."""

    is_sequence = True

    def length(self, feed: Feed) -> int:
        return len(next(iter(feed.values())))

    def converted(self, array: Array, convert: Callable[[Array], Array]) -> Array:
        return np.stack([convert(np.asarray(step)) for step in array])

    def _cut(self, feed: Feed) -> list[Feed]:
        if len(set(map(len, feed.values()))) > 1:
            counts = ", ".join(f"{len(array)} for {name!r}" for name, array in feed.items())
            raise QuantlineError(
                f"A sequence has unequal steps: {counts}. Give all inputs as many."
            )
        return [
            {name: np.asarray(array[step]) for name, array in feed.items()}
            for step in range(self.length(feed))
        ]

    def _joined(self, name: str, parts: Sequence[Array]) -> Array:
        """Give scores that lack a batch axis a row each, or the steps would pass for classes."""
        are_scores = all(isinstance(p, np.ndarray) and p.dtype.kind == "f" for p in parts)
        if are_scores and parts[0].ndim < 2 and len({part.shape for part in parts}) == 1:
            parts = [part.reshape(1, -1) for part in parts]
        return super()._joined(name, parts)


@dataclass(frozen=True)
class Decoding(Stepping):
    """A text's start goes in at once, as a prompt does in the prefill. The rest goes singly."""

    mask: str | None = None  # the input that also covers the tokens in the cache
    cache_flag: tuple[str, int] | None = None  # a merged decoder's input, and its rank
    width: int | None = None  # the tokens that every step takes, if the model fixes that
    unit, is_sequence = "token", True

    def length(self, feed: Feed) -> int:
        return int(next(iter(feed.values())).shape[-1])

    def _cut(self, feed: Feed) -> list[Feed]:
        count = self.length(feed)
        ends = range(count - min(_DECODED_TOKENS, count // 2), count + 1)
        if self.width:
            ends = range(self.width, count + 1, self.width)
        return [self._step(feed, *span) for span in zip([0, *ends], ends, strict=False)]

    def _step(self, feed: Feed, start: int, end: int) -> Feed:
        step = {
            name: np.ascontiguousarray(array[..., 0 if name == self.mask else start : end])
            for name, array in feed.items()
        }
        if self.cache_flag:
            step[self.cache_flag[0]] = np.full([1] * self.cache_flag[1], start > 0)
        return step
