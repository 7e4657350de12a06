"""A second `Runtime`, on onnx's reference evaluator. It notes what it is asked to do."""

import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from quantline.data.samples import Sample
from quantline.signature import InputSpec


def as_proto(model):
    if isinstance(model, ir.Model):
        return ir.to_proto(model)
    return onnx.load(model) if isinstance(model, Path) else onnx.load_model_from_string(model)


class ReferenceRuntime:
    name = "onnx.reference"

    def __init__(self):
        self.opened, self.runs = Counter(), Counter()  # by label
        self.lock = threading.Lock()

    def open(self, model, label, *, expose=(), **options):
        self.opened[label] += 1
        return ReferenceSession(self, as_proto(model), label, expose)

    def latencies(self, runs):
        """A millisecond for each node."""
        return [[float(len(session.model.graph.node))] for session, _ in runs]

    def integer_kernels(self, model, label):
        return set()


class ReferenceSession:
    def __init__(self, runtime, model, label, expose):
        self.runtime, self.model, self.label = runtime, model, label
        self.evaluator = ReferenceEvaluator(model)
        self.input_names = self.evaluator.input_names
        self.output_names = list(dict.fromkeys([*self.evaluator.output_names, *expose]))

    def run(self, feed, outputs=None):
        names = self.output_names if outputs is None else list(outputs)
        assert set(names) <= set(self.output_names), "an inner tensor was not exposed"
        with self.runtime.lock:
            self.runtime.runs[self.label] += 1
            return dict(zip(names, self.evaluator.run(names, feed), strict=True))


@dataclass(frozen=True)
class _Held:
    spec: InputSpec
    array: np.ndarray

    def read(self, paths):
        return self.array


def samples_of(arrays):
    """Samples for a model whose one input is `x`, named `0`, `1` and so on."""
    return [
        Sample([[(_Held(InputSpec("x", a.dtype, a.shape), a), [Path(str(n))])]], digest=str(n))
        for n, a in enumerate(arrays)
    ]
