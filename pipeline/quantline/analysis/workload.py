"""The sizes of a model's tensors and products, found by running it once."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from quantline.graph.editing import constant, name_of
from quantline.graph.io import serialize
from quantline.graph.work import count_macs, with_shape_outputs
from quantline.parallel import CORES
from quantline.runtime.session import Session
from quantline.signature import Feed

# Writing one value of a tensor takes about as long as this many multiply-accumulates.
MACS_PER_VALUE = 12


@dataclass(frozen=True)
class Workload:
    shapes: dict[str, tuple[int, ...]]
    macs: dict[str, int]
    values: int

    def size(self, tensor: str) -> int:
        return math.prod(self.shapes.get(tensor, (0,)))

    def extended_to(self, model: ir.Model) -> "Workload":
        """For a copy with further element-wise nodes, each shaped like its first input."""
        shapes = dict(self.shapes)
        for node in model.graph:
            if node.inputs and (shape := shapes.get(name_of(node.inputs[0]))) is not None:
                shapes.setdefault(name_of(node.outputs[0]), shape)
        return Workload(shapes, self.macs, self.values)

    @property
    def total(self) -> int:
        """One run, in multiply-accumulates. Budgets count in these, so no clock steers them."""
        return sum(self.macs.values()) + MACS_PER_VALUE * self.values


def measure_workload(model: ir.Model, feed: Feed) -> Workload:
    probe, outputs = with_shape_outputs(model)
    session = Session(
        serialize(probe, outputs.values()), "the float model", threads=CORES, optimize=False
    )
    found = session.run(feed, list(outputs.values()))
    shapes = {name: tuple(found[output].tolist()) for name, output in outputs.items()}
    values = sum(map(math.prod, shapes.values()))
    for name, value in model.graph.initializers.items():
        if (array := constant(value)) is not None:
            shapes[name] = array.shape
    return Workload(shapes, count_macs(model, shapes), values)
