"""What the fusions share: reading arithmetic in any operand order, and replacing a match."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import (
    Builder,
    constant,
    made_by,
    name_of,
    record_absorbed,
    sole_consumer,
    take_over,
)


@dataclass
class Match:
    """A chain of `nodes` whose last result equals gain · op_type(inputs)."""

    op_type: str
    inputs: list[ir.Value]
    nodes: list[ir.Node]
    gain: float = 1.0
    attributes: dict[str, Any] = field(default_factory=dict)

    def apply(self, builder: Builder) -> None:
        first, result = self.nodes[0], self.nodes[-1].outputs[0]
        fused = builder.node(self.op_type, self.inputs, f"{result.name}_fused", **self.attributes)
        output = fused.outputs[0]
        output.type, output.shape = result.type, result.shape
        if not close(self.gain, 1, 1e-6):
            gain = builder.float32(f"{result.name}_gain", self.gain)
            output = builder.op("Mul", [output, gain], f"{result.name}_scaled")
        take_over(result, output)
        fused.name = name_of(first)
        record_absorbed(fused, self.nodes)
        builder.graph.remove(self.nodes, safe=True)

    @property
    def is_self_contained(self) -> bool:
        """Whether nothing outside the match needs a value from inside it."""
        return all(
            not node.outputs[0].is_graph_output()
            and all(reader in self.nodes for reader in node.outputs[0].consumers())
            for node in self.nodes[:-1]
        )


@dataclass
class Product:
    """The expression gain · Π factors, and the nodes that compute it."""

    gain: float
    factors: list[ir.Value]
    nodes: list[ir.Node]


def close(value: float | None, expected: float, tolerance: float = 1e-4) -> bool:
    return value is not None and math.isclose(value, expected, rel_tol=tolerance)


def scalar(value: ir.Value | None) -> float | None:
    """Return the value, if it is one float32 number that cannot raise a tensor's rank above 1."""
    array = constant(value)
    is_scalar = array is not None and array.size == 1 and array.ndim <= 1
    return array.item() if array is not None and is_scalar and array.dtype == np.float32 else None


def plus(value: ir.Value | None, amount: float) -> tuple[ir.Node, ir.Value] | None:
    """Return the Add and x, if the value is x + amount."""
    add = made_by(value, "Add")
    for term, other in (add.inputs, add.inputs[::-1]) if add else ():
        if add and term is not None and close(scalar(other), amount):
            return add, term
    return None


def as_product(value: ir.Value, is_root: bool = True) -> Product:
    """Flatten nested Mul, and Div by a number, however the exporter grouped them."""
    if (number := scalar(value)) is not None:
        return Product(number, [], [])
    node = made_by(value, "Mul", "Div")
    if node is None or not (is_root or sole_consumer(value)):
        return Product(1.0, [value], [])
    left, right = (as_product(part, is_root=False) for part in node.inputs if part is not None)
    nodes = [*dict.fromkeys(left.nodes + right.nodes), node]
    if node.op_type == "Mul":
        return Product(left.gain * right.gain, left.factors + right.factors, nodes)
    if right.factors or right.gain == 0:
        return Product(1.0, [value], [])
    return Product(left.gain / right.gain, left.factors, nodes)
