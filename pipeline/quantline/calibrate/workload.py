"""The sizes of a model's tensors and products, found by running it once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from quantline.calibrate.probe import Probe
from quantline.data.samples import Sample
from quantline.data.steps import Decoding
from quantline.graph.editing import constant, name_of, operand
from quantline.graph.layers import Layer
from quantline.graph.macs import count_macs, with_shape_outputs
from quantline.parallel import CORES
from quantline.runtime.protocol import Runtime
from quantline.signature import Feed

# Writing one value of a tensor takes about as long as this many multiply-accumulates.
MACS_PER_VALUE = 12
_MACS_PER_TENSOR = 100_000  # for starting its node, which is all that a tiny node costs
_MACS_PER_WEIGHT = 4  # for reading it, which is all that a product with one row does
_MAX_TRIES = 16


@dataclass(frozen=True)
class Workload:
    """That of one sample: of all its steps, and of all turns of each loop."""

    shapes: dict[str, tuple[int, ...]]  # the largest that each tensor has
    macs: dict[str, int]
    values: int
    feed: Feed  # of the last step, with the float model's state
    prefill: Feed | None = None  # a decoder's first step
    sizes: dict[str, int] = field(default_factory=dict)  # of the tensors that are made repeatedly
    runs: dict[str, int] = field(default_factory=dict)  # how often those are
    reread: int = 0  # the weights that are read again in those runs

    def size(self, tensor: str) -> int:
        return self.sizes.get(tensor) or math.prod(self.shapes.get(tensor, (0,)))

    def macs_of_a_run(self, layer: Layer) -> float:
        return self.macs[layer.name] / self.runs.get(name_of(layer.output), 1)

    def extended_to(self, model: ir.Model) -> "Workload":
        """Add a copy's further element-wise nodes, each shaped like its first input."""
        shapes, sizes = dict(self.shapes), dict(self.sizes)
        for node in model.graph:
            source, result = name_of(operand(node, 0)), name_of(node.outputs[0])
            if source in shapes and result not in shapes:
                shapes[result], sizes[result] = shapes[source], sizes.get(source, 0)
        return replace(self, shapes=shapes, sizes=sizes)

    @property
    def total(self) -> int:
        """The cost of one sample in multiply-accumulates, the unit of every budget."""
        tensors = len(self.shapes) + sum(self.runs.values()) - len(self.runs)
        overhead = MACS_PER_VALUE * self.values + _MACS_PER_TENSOR * tensors
        return sum(self.macs.values()) + overhead + _MACS_PER_WEIGHT * self.reread


def measure_workload(runtime: Runtime, model: ir.Model, samples: Sequence[Sample]) -> Workload:
    """Measure on the first sample that gives every layer work; a filter may pass nothing.

    A branch that it does not take gets the sizes that another sample gave it.
    """
    measuring, outputs = with_shape_outputs(model)
    options = {"threads": CORES, "optimize": False}
    probe = Probe(runtime, measuring, "the float model", outputs.values(), **options)
    seen: list[Workload] = []
    for sample in samples[:_MAX_TRIES]:
        seen.append(_measured(model, probe, outputs, sample))
        if all(any(one.macs[name] for one in seen) for name in seen[0].macs):
            break
    largest = max(seen, key=lambda workload: workload.total)
    macs = {name: own or max(w.macs[name] for w in seen) for name, own in largest.macs.items()}
    shapes = {name: shape for one in (*seen, largest) for name, shape in one.shapes.items()}
    return replace(largest, macs=macs, shapes=shapes)


def _measured(model: ir.Model, probe: Probe, outputs: dict[str, str], sample: Sample) -> Workload:
    feeds, found = list[Feed](), dict[str, list[tuple[int, ...]]]()
    for feed, seen in probe.steps(sample, sample.feed()):
        feeds = [*feeds[:1], feed]
        for name, output in outputs.items():
            for shape in seen.get(output, ()):
                found.setdefault(name, []).append(tuple(shape.tolist()))
    shapes = {name: max(own, key=math.prod) for name, own in found.items()}
    sizes = {name: sum(map(math.prod, own)) for name, own in found.items()}
    runs = {name: len(own) for name, own in found.items() if len(own) > 1}
    constants = {name: constant(value) for name, value in model.graph.initializers.items()}
    shapes |= {name: array.shape for name, array in constants.items() if array is not None}
    macs, reread = count_macs(model, shapes), 0
    for node in model.graph:
        result = next((name for name in map(name_of, node.outputs) if name in runs), None)
        if result and node.name in macs:
            macs[name_of(node)] = (
                macs[name_of(node)] * sizes[result] // (math.prod(shapes[result]) or 1)
            )
            weights = (constant(value) for value in node.inputs)
            reread += (runs[result] - 1) * sum(w.size for w in weights if w is not None)
    prefill = feeds[0] if isinstance(sample.stepping, Decoding) else None
    repeated = {name: sizes[name] for name in runs}
    return Workload(shapes, macs, sum(sizes.values()), feeds[-1], prefill, repeated, runs, reread)


def affordable(budget: float, cost: float, least: int) -> int:
    """Return how many runs of this cost fit into the budget, but never fewer than `least`."""
    return max(least, int(budget / max(cost, 1)))
