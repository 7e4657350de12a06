"""Runs the float model with changes. It runs in segments, and only those behind a change rerun."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantline.calibrate.statistics import stride_for
from quantline.data.samples import Item, Sample
from quantline.graph.editing import name_of
from quantline.graph.interpreter import Interpreter
from quantline.graph.segments import Segment, split_after
from quantline.metrics.noise import RelativeNoise
from quantline.parallel import ordered_map
from quantline.runtime.protocol import Runtime, Session
from quantline.signature import Array, Feed, Outputs

_RATED_VALUES = 8192
_MOST_STEPS = 128  # of a sequence; a ranking needs only the order


@dataclass(frozen=True)
class Change:
    """A change to the float model: `tensor` passes through `distort`, or constants get `weights`.

    With `readers`, only segments that hold one of those nodes see the distortion.
    """

    tensor: str
    distort: Callable[[Array], Array] | None = None
    readers: frozenset[str] | None = None
    weights: Callable[[], Mapping[str, Array]] = field(default=dict)
    key: str | None = None  # equal for equal changes, so that a result can be remembered

    def is_seen_by(self, nodes: Sequence[ir.Node]) -> bool:
        return self.readers is None or any(node.name in self.readers for node in nodes)


class _Unchanged(NamedTuple):
    sample: Sample
    item: Item
    steps: list[Feed]
    tensors: list[Feed]  # of each step
    outputs: Outputs


class SegmentRunner:
    def __init__(
        self, runtime: Runtime, model: ir.Model, changes: Sequence[Change], metric: RelativeNoise
    ) -> None:
        cuts = {change.tensor for change in changes}
        readers = {name for change in changes for name in change.readers or ()}
        cuts |= {name_of(node.outputs[0]) for node in model.graph if node.name in readers}
        self.runtime, self.pieces, self.metric = runtime, split_after(model, cuts), metric
        self.outputs = list(model.graph.outputs)
        self._sessions: dict[object, Session] = {}
        self._last: _Unchanged | None = None

    def on(self, sample: Sample) -> Callable[[Sequence[Change]], Array]:
        """Return what measures the noise of changes on this sample."""
        return partial(self._noise, self._unchanged(sample))

    def coarseness(self, sample: Sample, changes: Sequence[Change]) -> Array:
        """Return each distortion's noise over a typical value's square, which no outlier sways."""
        tensors = self._unchanged(sample).tensors[-1]

        def rate(change: Change) -> float:
            if (
                change.distort is None
                or (tensor := tensors.get(change.tensor)) is None
                or not tensor.size
            ):
                return 1
            step = stride_for(tensor.size, _RATED_VALUES)
            values, rounded = (np.ravel(a)[::step] for a in (tensor, change.distort(tensor)))
            typical = np.median(np.abs(values[values != 0])) if values.any() else 1
            return float(np.mean(np.square((rounded - values) / np.float64(typical))))

        rates: Array = np.nan_to_num(list(ordered_map(rate, changes)), nan=1)
        return rates.clip(1e-12, 1)

    def session_of(self, segment: Segment, examples: Feed, weights: Feed) -> Session:
        """Only a session with the model's own weights is kept."""
        key = segment.key(examples)
        if weights or (session := self._sessions.get(key)) is None:
            content = segment.runnable(examples, weights)
            session = self.runtime.open(content, "a part of the model", pool_memory=False)
        return session if weights else self._sessions.setdefault(key, session)

    def _unchanged(self, sample: Sample) -> _Unchanged:
        """Run the model as it is, and keep the tensors that cross a cut."""
        if self._last is None or self._last.sample is not sample:
            self._last, feed, tensors = None, sample.feed(), list[Feed]()
            steps, run = sample.stepping.steps(feed)[:_MOST_STEPS], _ChangedRun(self, ())

            def run_step(step: Feed) -> Outputs:
                outputs = run.step(step, {})
                tensors.append(run.tensors)
                return outputs

            outputs = sample.stepping.run(run_step, steps)
            self._last = _Unchanged(sample, Item("", (), feed=feed), steps, tensors, outputs)
        return self._last

    def _noise(self, clean: _Unchanged, changes: Sequence[Change]) -> Array:
        """Return the outputs' noise with all the changes made at once."""
        run, tensors = _ChangedRun(self, changes), iter(clean.tensors)
        actual = clean.sample.stepping.run(lambda step: run.step(step, next(tensors)), clean.steps)
        return self.metric.compare(clean.item, clean.outputs, actual)


class _ChangedRun(Interpreter):
    def __init__(self, runner: SegmentRunner, changes: Sequence[Change]) -> None:
        super().__init__({})
        self._runner, self._change_of = runner, {change.tensor: change for change in changes}
        self._weights = {name: a for change in changes for name, a in change.weights().items()}
        self._sessions: dict[object, Session] = {}
        self._distorted: dict[str, tuple[Array, Array]] = {}  # the latest value, before and after

    def step(self, feed: Feed, clean: Feed) -> Outputs:
        """`clean` has the tensors of the same step without the changes."""
        self.tensors, self._clean = dict(feed), clean
        self.run(self._runner.pieces)
        return {name_of(value): self.read(value, ()) for value in self._runner.outputs}

    def read(self, value: ir.Value, readers: Sequence[ir.Node]) -> Array:
        array, change = super().read(value, readers), self._change_of.get(name := name_of(value))
        if change is None or change.distort is None or not change.is_seen_by(readers):
            return array
        if name not in self._distorted or self._distorted[name][0] is not array:
            self._distorted[name] = array, change.distort(array)
        return self._distorted[name][1]

    def run_segment(self, segment: Segment, inputs: Feed) -> Outputs:
        clean = self._clean
        is_changed = bool(self._weights) and any(v.name in self._weights for v in segment.constants)
        is_same = all(array is clean.get(name) for name, array in inputs.items())
        if is_same and not is_changed and segment.outputs[0] in clean:
            return {name: clean[name] for name in segment.outputs}
        if (key := segment.key(inputs)) not in self._sessions:
            weights = self._weights if is_changed else {}
            self._sessions[key] = self._runner.session_of(segment, inputs, weights)
        return self._sessions[key].run(inputs)
