"""Writes one node as a formula of other operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import (
    Builder,
    attribute,
    name_of,
    operand,
    record_absorbed,
    take_over,
)
from quantline.signature import Array

Operand = ir.Value | Array | Sequence[float] | float | None
_PART_OF = "quantline.part_of"


def whole_of(node: ir.Node) -> str:
    """Return the name of the node that this one helps to spell out, or else its own."""
    return str(node.meta.get(_PART_OF, name_of(node)))


class Formula:
    """Adds the nodes that stand for one node. Numbers and arrays become constants."""

    def __init__(self, builder: Builder, node: ir.Node, opset: int) -> None:
        self.builder, self.node, self.opset = builder, node, opset
        self.x = operand(node, 0)
        self.shape = self.x.shape if self.x else None

    def __call__(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        name = name_of(self.node)
        inputs = [
            item
            if item is None or isinstance(item, ir.Value)
            else self.builder.float32(f"{name}_constant", item)
            for item in operands
        ]
        node = self.builder.node(op_type, inputs, f"{name}_{op_type.lower()}", **attributes)
        node.meta[_PART_OF] = whole_of(self.node)
        return node.outputs[0]

    def replace_node(self, result: ir.Value) -> None:
        """Put the result in the node's place. The node that gives it takes the old one's name."""
        last = result.producer()
        assert last is not None
        take_over(self.node.outputs[0], result)
        self.builder.graph.remove(self.node, safe=True)
        last.name = self.node.name
        record_absorbed(last, [self.node])

    def ints(self, values: Sequence[int]) -> ir.Value:
        return self.builder.constant(f"{self.node.name}_sizes", np.array(values, np.int64))

    def mean(self, x: Operand, axes: Sequence[int]) -> ir.Value:
        if self.opset >= 18:
            return self("ReduceMean", x, self.ints(axes))
        return self("ReduceMean", x, axes=list(axes))

    def over(
        self, op_type: str, x: ir.Value | None, axes: Sequence[int], **attributes: Any
    ) -> ir.Value:
        """Add a Squeeze, Unsqueeze or ReduceSum, whose axes became an input in opset 13."""
        if self.opset >= 13:
            return self(op_type, x, self.ints(axes), **attributes)
        return self(op_type, x, axes=list(axes), **attributes)

    def total(self, x: Operand) -> ir.Value:
        """Sum over the axes that the node reduces."""
        axes = attribute(self.node, "axes")
        kept = ("keepdims", "noop_with_empty_axes")
        options = {key: attribute(self.node, key) for key in kept if key in self.node.attributes}
        return self("ReduceSum", x, self.ints(axes) if axes else operand(self.node, 1), **options)

    def standardized(self, x: Operand, axes: Sequence[int]) -> ir.Value:
        centred = self("Sub", x, self.mean(x, axes))
        variance = self.mean(self("Mul", centred, centred), axes)
        safe = self("Add", variance, attribute(self.node, "epsilon", 1e-5))
        return self("Mul", centred, self("Pow", safe, -0.5))

    def by_channel(self, values: Array) -> Array:
        return values.reshape(-1, *[1] * (len(self.shape or ()) - 2))

    def softplus(self) -> ir.Value:
        """max(x, 0) + log(1 + exp(−|x|)), which cannot overflow."""
        rest = self("Exp", self("Mul", self("Abs", self.x), -1))
        return self("Add", self("Relu", self.x), self("Log", self("Add", rest, 1)))

    def elu(self, alpha: float) -> ir.Value:
        """max(x, 0) + α · (exp(min(x, 0)) − 1)"""
        below = self("Add", self("Exp", self("Clip", self.x, None, 0)), -1)
        return self("Add", self("Relu", self.x), self("Mul", below, alpha))
