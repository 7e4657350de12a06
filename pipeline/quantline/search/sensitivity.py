"""Sensitivity: the output error that one change causes on its own, in an otherwise float model.

The model runs in segments, so a change reruns only what lies downstream of it.
"""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from quantline.data.samples import Item, Sample
from quantline.graph.editing import constant, name_of
from quantline.graph.segments import Segment, split_after
from quantline.metrics.noise import RelativeNoise
from quantline.parallel import ordered_map
from quantline.progress import Progress
from quantline.runtime.protocol import Runtime, Session
from quantline.signature import Array, Feed

_TASK = "measuring sensitivity"


@dataclass(frozen=True)
class Change:
    """A change to the float model: `tensor` passes through `distort`, or constants get `weights`.

    With `readers`, only segments that hold one of those nodes see the distortion.
    """

    tensor: str
    distort: Callable[[Array], Array] | None = None
    readers: frozenset[str] | None = None
    weights: Callable[[], Mapping[str, Array]] = field(default=dict)

    def is_seen_by(self, nodes: Sequence[ir.Node]) -> bool:
        return self.readers is None or any(node.name in self.readers for node in nodes)


def measure_changes(
    runtime: Runtime,
    model: ir.Model,
    changes: Sequence[Change],
    samples: Sequence[Sample],
    noise_metric: RelativeNoise,
    progress: Progress,
    loss_of: Callable[[Array], float] = np.mean,
) -> Array:
    """Return the loss of each change on each sample: [changes, samples].

    `loss_of` reduces one sample's row of a `NoiseScore`.
    """
    runner = _SegmentRunner(runtime, model, changes, noise_metric)
    alone = [[change] for change in changes]

    def losses() -> Iterator[float]:
        for sample in samples:
            yield from map(loss_of, ordered_map(runner.on(sample), alone))

    found = progress.track(losses(), len(changes) * len(samples), _TASK)
    return np.reshape(list(found), (len(samples), len(changes))).T


def estimate_changes(
    runtime: Runtime,
    model: ir.Model,
    changes: Sequence[Change],
    sample: Sample,
    noise_metric: RelativeNoise,
    progress: Progress,
    runs: int,
) -> Array:
    """Estimate each change's loss from at most `runs` runs, however many changes there are.

    Independent noises add up, so changes are made in groups, whose members share the loss. Half
    of the runs go to halving the worst group again and again, which singles out what dominates.
    """
    runner = _SegmentRunner(runtime, model, changes, noise_metric)
    noise_of, losses = runner.on(sample), np.zeros(len(changes))
    worst_first: list[tuple[float, list[int]]] = []

    def measure(groups: Sequence[Array]) -> Iterator[None]:
        members = [[changes[index] for index in group] for group in groups]
        noises = ordered_map(noise_of, members)
        for group, noise in zip(groups, noises, strict=True):
            losses[group] = noise.mean() / len(group)
            if len(group) > 1:
                heapq.heappush(worst_first, (-noise.mean(), group.tolist()))
            yield

    def all_runs() -> Iterator[None]:
        yield from measure(np.array_split(np.arange(len(changes)), min(runs // 2, len(changes))))
        for _ in range(runs // 4):
            if worst_first:
                yield from measure(np.array_split(heapq.heappop(worst_first)[1], 2))

    list(progress.track(all_runs(), runs, _TASK))
    return losses


class _SegmentRunner:
    def __init__(
        self, runtime: Runtime, model: ir.Model, changes: Sequence[Change], metric: RelativeNoise
    ) -> None:
        cuts = {change.tensor for change in changes}
        readers = {name for change in changes for name in change.readers or ()}
        cuts |= {name_of(node.outputs[0]) for node in model.graph if node.name in readers}
        self.runtime, self.segments, self.metric = runtime, split_after(model, cuts), metric
        self.outputs = [name_of(value) for value in model.graph.outputs]
        self.sessions: list[Session] = []
        arrays = {name_of(value): constant(value) for value in model.graph.outputs}
        self.constants = {name: array for name, array in arrays.items() if array is not None}

    def on(self, sample: Sample) -> Callable[[Sequence[Change]], Array]:
        """Run the unchanged model. Return what measures the noise of changes on this sample."""
        feed = sample.feed()
        tensors = feed | self.constants  # all that cross a cut
        for position, segment in enumerate(self.segments):
            if position == len(self.sessions):
                self.sessions.append(self._open(segment, tensors, {}))
            inputs = {name: tensors[name] for name in map(name_of, segment.inputs)}
            tensors |= self.sessions[position].run(inputs)
        return partial(self._noise, Item("", (), feed=feed), tensors)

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
