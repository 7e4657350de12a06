"""The sizes of a model's tensors and products, found by running it once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from quantline.data.samples import Sample
from quantline.graph.editing import constant, name_of
from quantline.graph.macs import count_macs, with_shape_outputs
from quantline.parallel import CORES
from quantline.runtime.protocol import Runtime
from quantline.signature import Feed

# Writing one value of a tensor takes about as long as this many multiply-accumulates.
MACS_PER_VALUE = 12
_MACS_PER_TENSOR = 100_000  # for starting its node, which is all that a tiny node costs
_MAX_TRIES = 16


@dataclass(frozen=True)
class Workload:
    shapes: dict[str, tuple[int, ...]]
    macs: dict[str, int]
    values: int
    feed: Feed

    def size(self, tensor: str) -> int:
        return math.prod(self.shapes.get(tensor, (0,)))

    def extended_to(self, model: ir.Model) -> "Workload":
        """Add a copy's further element-wise nodes, each shaped like its first input."""
        shapes = dict(self.shapes)
        for node in model.graph:
            if node.inputs and (shape := shapes.get(name_of(node.inputs[0]))) is not None:
                shapes.setdefault(name_of(node.outputs[0]), shape)
        return Workload(shapes, self.macs, self.values, self.feed)

    @property
    def total(self) -> int:
        """The cost of one run in multiply-accumulates, the unit of every budget."""
        overhead = MACS_PER_VALUE * self.values + _MACS_PER_TENSOR * len(self.shapes)
        return sum(self.macs.values()) + overhead


def measure_workload(runtime: Runtime, model: ir.Model, samples: Sequence[Sample]) -> Workload:
    """Measure on the first sample that gives every layer work; a filter may pass nothing."""
    probe, outputs = with_shape_outputs(model)
    session = runtime.open(
        probe, "the float model", expose=outputs.values(), threads=CORES, optimize=False
    )
    constants = {name: constant(value) for name, value in model.graph.initializers.items()}
    seen = []
    for sample in samples[:_MAX_TRIES]:
        feed = sample.feed()
        found = session.run(feed, list(outputs.values()))
        shapes = {name: tuple(found[output].tolist()) for name, output in outputs.items()}
        values = sum(map(math.prod, shapes.values()))
        shapes |= {name: array.shape for name, array in constants.items() if array is not None}
        seen.append(Workload(shapes, count_macs(model, shapes), values, feed))
        if all(seen[-1].macs.values()):
            break
    return max(seen, key=lambda workload: workload.total)


def affordable(budget: float, cost: float, least: int) -> int:
    """Return how many runs of this cost fit into the budget, but never fewer than `least`."""
    return max(least, int(budget / max(cost, 1)))
