"""Finds the range outside which a tensor's readers saturate."""

import math

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import attribute, constant, is_op, operand, sole_consumer
from quantline.signature import Array

Bounds = tuple[Array | float, Array | float]  # arrays broadcast against the tensor
OPEN: Bounds = (-math.inf, math.inf)

# Beyond these, each function is within 0.003 of its limit.
_FLAT_OUTSIDE: dict[str, Bounds] = {
    "Sigmoid": (-8, 8),
    "Tanh": (-4, 4),
    "HardSwish": (-3, math.inf),
    "Gelu": (-4, math.inf),
}


def clamp_bounds(node: ir.Node) -> tuple[float, float] | None:
    """Return the constant bounds of a Relu or Clip."""
    if is_op(node, "Relu"):
        return 0.0, math.inf
    if not is_op(node, "Clip"):
        return None
    bounds = [-math.inf, math.inf]
    for side in (0, 1):
        if (value := operand(node, side + 1)) is not None:
            if (array := constant(value)) is None:
                return None
            bounds[side] = array.item()
    return bounds[0], bounds[1]


def visible_range(value: ir.Value) -> Bounds:
    readers = value.consumers()
    if value.is_graph_output() or not readers:
        return OPEN
    if gate := self_gate(value):  # x · gate(x) is flat only where the gate is shut
        return _seen_by(gate[0], value)[0], math.inf
    low, high = _seen_by(readers[0], value)
    for reader in readers[1:]:
        other = _seen_by(reader, value)
        low, high = np.minimum(low, other[0]), np.maximum(high, other[1])
    return low, high


def self_gate(value: ir.Value) -> tuple[ir.Node, ir.Node] | None:
    """Return the gate's first node and the Mul, if the value is only x in x · sigmoid(k·x)."""
    readers = value.consumers()
    for first, product in (readers, readers[::-1]) if len(readers) == 2 else ():
        gate: ir.Node | None = first
        if _positive_factor(first) is not None:
            gate = sole_consumer(first.outputs[0])
        is_gate = is_op(gate, "Sigmoid", "HardSigmoid") and is_op(product, "Mul")
        if gate and is_gate and sole_consumer(gate.outputs[0]) is product:
            return None if value.is_graph_output() else (first, product)
    return None


def _seen_by(node: ir.Node, value: ir.Value) -> Bounds:
    if (factor := _positive_factor(node)) is not None:
        low, high = visible_range(node.outputs[0])
        if factor.size == 1:
            return low / factor.item(), high / factor.item()
        return low / factor, high / factor
    if node.domain != "" or node.inputs[0] is not value:
        return OPEN
    if node.op_type == "HardSigmoid" and (slope := attribute(node, "alpha", 0.2)) > 0:
        offset = attribute(node, "beta", 0.5)
        return -offset / slope, (1 - offset) / slope
    return clamp_bounds(node) or _FLAT_OUTSIDE.get(node.op_type, OPEN)


def _positive_factor(node: ir.Node) -> Array | None:
    for array in map(constant, node.inputs if is_op(node, "Mul") else ()):
        if array is not None and array.size and array.min() > 0:
            return array
    return None
