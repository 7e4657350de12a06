"""Runs the float model with changes. It runs in segments, and only those behind a change rerun."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from quantline.calibrate.statistics import stride_for
from quantline.data.samples import Item, Sample
from quantline.graph.editing import constant, name_of
from quantline.graph.segments import Segment, split_after
from quantline.metrics.noise import RelativeNoise
from quantline.parallel import ordered_map
from quantline.runtime.protocol import Runtime, Session
from quantline.signature import Array, Feed

_RATED_VALUES = 8192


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


class SegmentRunner:
    def __init__(
        self, runtime: Runtime, model: ir.Model, changes: Sequence[Change], metric: RelativeNoise
    ) -> None:
        cuts = {change.tensor for change in changes}
        readers = {name for change in changes for name in change.readers or ()}
        cuts |= {name_of(node.outputs[0]) for node in model.graph if node.name in readers}
        self.runtime, self.segments, self.metric = runtime, split_after(model, cuts), metric
        self.outputs = [name_of(value) for value in model.graph.outputs]
        self.sessions: list[Session] = []
        self._last: tuple[Sample, Item, dict[str, Array]] | None = None
        arrays = {name_of(value): constant(value) for value in model.graph.outputs}
        self.constants = {name: array for name, array in arrays.items() if array is not None}

    def on(self, sample: Sample) -> Callable[[Sequence[Change]], Array]:
        """Return what measures the noise of changes on this sample."""
        return partial(self._noise, *self._unchanged(sample))

    def coarseness(self, sample: Sample, changes: Sequence[Change]) -> Array:
        """Return each distortion's noise over a typical value's square, which no outlier sways."""
        tensors = self._unchanged(sample)[1]

        def rate(change: Change) -> float:
            if change.distort is None or not (tensor := tensors[change.tensor]).size:
                return 1
            step = stride_for(tensor.size, _RATED_VALUES)
            values, rounded = (np.ravel(a)[::step] for a in (tensor, change.distort(tensor)))
            typical = np.median(np.abs(values[values != 0])) if values.any() else 1
            return float(np.mean(np.square((rounded - values) / np.float64(typical))))

        rates: Array = np.nan_to_num(list(ordered_map(rate, changes)), nan=1)
        return rates.clip(1e-12, 1)

    def _unchanged(self, sample: Sample) -> tuple[Item, dict[str, Array]]:
        """Run the model as it is, and keep the tensors that cross a cut."""
        if self._last is None or self._last[0] is not sample:
            self._last, feed = None, sample.feed()
            tensors = feed | self.constants
            for position, segment in enumerate(self.segments):
                if position == len(self.sessions):
                    self.sessions.append(self._open(segment, tensors, {}))
                inputs = {name: tensors[name] for name in map(name_of, segment.inputs)}
                tensors |= self.sessions[position].run(inputs)
            self._last = sample, Item("", (), feed=feed), tensors
        return self._last[1:]

    def _noise(self, item: Item, clean: dict[str, Array], changes: Sequence[Change]) -> Array:
        """Return the outputs' noise with all the changes made at once."""
        tensors = dict(clean)
        weights = {name: array for change in changes for name, array in change.weights().items()}
        change_of = {change.tensor: change for change in changes}
        distorted: dict[str, Array] = {}

        def read(name: str, nodes: Sequence[ir.Node]) -> Array:
            change = change_of.get(name)
            if change is None or change.distort is None or not change.is_seen_by(nodes):
                return tensors[name]
            if name not in distorted:
                distorted[name] = change.distort(tensors[name])
            return distorted[name]

        for segment, session in zip(self.segments, self.sessions, strict=True):
            inputs = {name: read(name, segment.nodes) for name in map(name_of, segment.inputs)}
            if any(value.name in weights for value in segment.constants):
                tensors |= self._open(segment, inputs, weights).run(inputs)
            elif any(array is not clean[name] for name, array in inputs.items()):
                tensors |= session.run(inputs)
        expected = {name: clean[name] for name in self.outputs}
        return self.metric.compare(item, expected, {name: read(name, ()) for name in self.outputs})

    def _open(self, segment: Segment, examples: Feed, weights: Feed) -> Session:
        content = segment.runnable(examples, weights)
        return self.runtime.open(content, "a part of the model", pool_memory=False)
