"""The output error that one change causes on its own, in an otherwise float model.

The model runs in segments, so a change reruns only what lies downstream of it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from quantline.analysis.objective import Objective
from quantline.data.samples import Sample
from quantline.graph.editing import name_of
from quantline.graph.segments import Segment, split_after
from quantline.parallel import ordered_map
from quantline.progress import Progress
from quantline.runtime.session import Session
from quantline.signature import Array


@dataclass(frozen=True)
class Change:
    """Either `tensor` passes through `distort`, or the constants behind it become `weights`.

    With `readers`, only segments that hold one of those nodes see the distortion.
    """

    tensor: str
    distort: Callable[[Array], Array] | None = None
    readers: frozenset[str] | None = None
    weights: Callable[[], Mapping[str, Array]] = field(default=dict)


def measure_changes(
    model: ir.Model,
    changes: Sequence[Change],
    samples: Sequence[Sample],
    objective: Objective,
    progress: Progress,
    loss_of: Callable[[Array], float] = np.mean,
) -> Array:
    """The loss of each change on each sample: [changes, samples].

    `loss_of` reduces one sample's row of a `Score`.
    """
    cuts = {change.tensor for change in changes}
    readers = {name for change in changes for name in change.readers or ()}
    cuts |= {name_of(node.outputs[0]) for node in model.graph if node.name in readers}
    runner = _Runner(model, split_after(model, cuts), objective)

    def losses() -> Iterator[float]:
        for sample in samples:
            yield from map(loss_of, ordered_map(partial(runner.noise, runner.run(sample)), changes))

    found = progress.track(losses(), len(changes) * len(samples), "measuring sensitivity")
    return np.reshape(list(found), (len(samples), len(changes))).T


class _Runner:
    def __init__(self, model: ir.Model, segments: list[Segment], objective: Objective) -> None:
        self.segments, self.objective = segments, objective
        self.sessions: list[Session] = []
        self.constants = {
            name_of(value): value.const_value.numpy()
            for value in model.graph.outputs
            if value.const_value is not None
        }

    def run(self, sample: Sample) -> dict[str, Array]:
        """Every tensor that crosses a cut."""
        tensors = sample.feed() | self.constants
        for position, segment in enumerate(self.segments):
            if position == len(self.sessions):
                self.sessions.append(_open(segment, tensors, {}))
            tensors |= _run(self.sessions[position], segment, tensors)
        return tensors

    def noise(self, clean: dict[str, Array], change: Change) -> Array:
        tensors, name, weights = dict(clean), change.tensor, change.weights()
        distorted = {name: change.distort(clean[name])} if change.distort else {}
        for segment, session in zip(self.segments, self.sessions, strict=True):
            sees = change.readers is None or any(n.name in change.readers for n in segment.nodes)
            inputs = tensors | distorted if sees else tensors
            if any(value.name in weights for value in segment.constants):
                tensors |= _run(_open(segment, inputs, weights), segment, inputs)
            elif any(inputs[name_of(v)] is not clean[name_of(v)] for v in segment.inputs):
                tensors |= _run(session, segment, inputs)
        outputs = tensors | distorted if change.readers is None else tensors
        return self.objective.noise(clean, outputs)


def _open(segment: Segment, examples: Mapping[str, Array], weights: Mapping[str, Array]) -> Session:
    return Session(segment.runnable(examples, weights), "a part of the model", pool_memory=False)


def _run(session: Session, segment: Segment, tensors: Mapping[str, Array]) -> dict[str, Array]:
    return session.run({name_of(value): tensors[name_of(value)] for value in segment.inputs})
