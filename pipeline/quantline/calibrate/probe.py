"""Runs a model on a sample and shows its inner tensors, over all steps and all turns of a loop."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quantline.data.samples import Sample
from quantline.graph.control_flow import is_flat
from quantline.graph.editing import name_of
from quantline.graph.interpreter import Interpreter
from quantline.graph.segments import Segment, split_after
from quantline.runtime.protocol import Runtime, Session
from quantline.signature import Array, Feed, Outputs

Seen = dict[str, list[Array]]  # each tensor's values, in the order of their making
_MOST_VALUES = 2**26  # of one sample; beyond that, steps are skipped evenly


class Probe:
    """`options` are those of `Runtime.open`. A tensor in a body that did not run is left out."""

    def __init__(
        self, runtime: Runtime, model: ir.Model, label: str, tensors: Iterable[str], **options: Any
    ) -> None:
        self._model, self._label, self._tensors = model, label, dict.fromkeys(tensors)
        self._runtime, self._options = runtime, options
        self._sessions: dict[object, Session] = {}
        if is_flat(model):
            self._pieces = split_after(model, (), self._tensors)
        else:
            inputs = set(map(name_of, model.graph.inputs))
            self._inner = [name for name in self._tensors if name not in inputs]
            self._session = runtime.open(model, label, expose=self._inner, **options)

    def steps(self, sample: Sample, feed: Feed) -> Iterator[tuple[Feed, Seen]]:
        """Yield what each step was fed, and the tensors that it made."""
        states, seen = [state.output for state in sample.stepping.states], Seen()

        def run(step: Feed) -> Outputs:
            seen.update((name, [step[name]]) for name in self._tensors if name in step)
            if not is_flat(self._model):
                outputs = self._session.run(step, list(dict.fromkeys([*self._inner, *states])))
                seen.update((name, [outputs[name]]) for name in self._inner)
                return outputs
            watcher = _Watcher(step, self, self._tensors, seen)
            watcher.run(self._pieces)
            return watcher.tensors

        for step, _ in sample.stepping.play(run, sample.stepping.steps(feed)):
            yield step, dict(seen)
            seen.clear()

    def tensors(self, sample: Sample, feed: Feed) -> dict[str, Array]:
        """Return each tensor with all its values joined."""
        kept, stride = dict[int, Seen](), 1
        for number, (_, seen) in enumerate(self.steps(sample, feed)):
            if number == 1:
                size = sum(array.size for arrays in seen.values() for array in arrays)
                stride = math.ceil(size * sample.stepping.length(feed) / _MOST_VALUES) or 1
            if number % stride == 0:
                kept[number] = seen
        found = {n: [a for seen in kept.values() for a in seen.get(n, ())] for n in self._tensors}
        return {name: _joined(arrays) for name, arrays in found.items() if arrays}

    def session_of(self, segment: Segment, inputs: Feed) -> Session:
        if (key := segment.key(inputs)) not in self._sessions:
            model = segment.runnable(inputs, {})
            self._sessions[key] = self._runtime.open(model, self._label, **self._options)
        return self._sessions[key]


class _Watcher(Interpreter):
    def __init__(self, feed: Feed, probe: Probe, watched: Collection[str], seen: Seen) -> None:
        super().__init__(feed)
        self._probe, self._watched, self._seen = probe, watched, seen

    def run_segment(self, segment: Segment, inputs: Feed) -> Outputs:
        return self._probe.session_of(segment, inputs).run(inputs)

    def write(self, tensors: Outputs) -> None:
        super().write(tensors)
        for name, array in tensors.items():
            if name in self._watched:
                self._seen.setdefault(name, []).append(array)


def _joined(arrays: Sequence[Array]) -> Array:
    """Join along an axis that holds no channels: the first, or the one whose size varies."""
    if len(arrays) == 1:
        return arrays[0]
    arrays = list(map(np.atleast_2d, arrays))
    sizes = zip(*(array.shape for array in arrays), strict=False)
    varying = [axis for axis, own in enumerate(sizes) if len(set(own)) > 1]
    if len(varying) <= 1 and len({array.ndim for array in arrays}) == 1:
        return np.concatenate(arrays, sum(varying))
    width = arrays[0].shape[-1] if len({array.shape[-1] for array in arrays}) == 1 else 1
    return np.concatenate([array.reshape(-1, width or 1) for array in arrays])
