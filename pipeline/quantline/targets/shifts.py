"""The bounds between the power-of-two scales around one node."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from quantline.graph.editing import attribute, is_op
from quantline.graph.qdq import is_dequantizer, is_quantizer
from quantline.targets.schema import Shifts

RESULT = -1
_GATE_POSITION = 7  # of a HardSigmoid's result


@dataclass(frozen=True)
class Bound:
    """Limits on a shift. `if_low` and `if_high` name the operand to coarsen after a miss."""

    label: str
    value: int
    low: int
    high: int
    if_low: int | None = None
    if_high: int | None = None

    @property
    def holds(self) -> bool:
        return self.low <= self.value <= self.high

    @property
    def to_coarsen(self) -> int | None:
        return None if self.holds else self.if_low if self.value < self.low else self.if_high


def position(scale: float) -> int:
    return -round(math.log2(scale))


def is_standard_gate(node: ir.Node | None) -> bool:
    """Tell whether the node is the HardSigmoid of a hard-swish: clip(x / 6 + 1/2, 0, 1)."""
    if node is None or not is_op(node, "HardSigmoid"):
        return False
    slope, offset = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
    return math.isclose(slope, 1 / 6, rel_tol=1e-4) and offset == 0.5


def operator_bounds(
    op_type: str, inputs: Sequence[int], result: int, shifts: Shifts, is_swish: bool = False
) -> list[Bound]:
    finest, coarsest = inputs.index(max(inputs)), inputs.index(min(inputs))
    of_swish = shifts.swish or shifts.mul
    if op_type in ("Add", "Sub"):
        gap = max(inputs) - min(inputs)
        return [
            Bound("shift between its inputs", gap, 0, shifts.add_inputs, None, finest),
            Bound("shift to its result", min(inputs) - result, *shifts.add, RESULT, coarsest),
        ]
    if op_type == "Mul":
        # A gate's scale is fixed, so the other input gives way.
        yielding = coarsest if is_swish and inputs[finest] == _GATE_POSITION else finest
        low, high = of_swish if is_swish else shifts.mul
        return [Bound("shift to its result", sum(inputs) - result, low, high, RESULT, yielding)]
    bounds = [Bound("input position", inputs[0], *shifts.gate_input, None, 0)]
    if op_type == "HardSwish":
        shift = inputs[0] + _GATE_POSITION - result
        return [*bounds, Bound("shift to its result", shift, *of_swish, RESULT, 0)]
    return bounds if op_type in ("HardSigmoid", "Sigmoid") else []


def layer_bound(product: int, result: int, shifts: Shifts) -> Bound:
    """Bound a layer's output shift. `product` is its input's position plus its weight's."""
    return Bound("shift to its result", product - result, *shifts.layer, RESULT)


def bias_bound(product: int, result: int, bias: int, shifts: Shifts, is_leaky: bool) -> Bound:
    """Bound the shift of a layer's bias. It `is_leaky` if a LeakyRelu reads the layer's result."""
    lowest = min(0, product - result - shifts.layer[1])
    if is_leaky and shifts.leaky_bias is not None:
        lowest = shifts.leaky_bias
    return Bound("shift of its bias", product - bias, lowest, shifts.bias)


def feeds_leaky_relu(value: ir.Value) -> bool:
    """Tell whether a LeakyRelu reads the value, perhaps behind its Q/DQ pair."""
    return any(
        is_op(node, "LeakyRelu")
        or ((is_quantizer(node) or is_dequantizer(node)) and feeds_leaky_relu(node.outputs[0]))
        for node in value.consumers()
    )


def is_swish(node: ir.Node) -> bool:
    """Tell whether a gate also reads one of a Mul's inputs, perhaps through another pair."""
    values = [value for value in node.inputs if value and is_op(node, "Mul")]
    pairs = (value.producer() for value in values)
    integers = [n.inputs[0] for n in pairs if n and is_dequantizer(n) and n.inputs[0]]
    values += [reader.outputs[0] for value in integers for reader in value.consumers()]
    return any(is_op(n, "HardSigmoid", "Sigmoid") for value in values for n in value.consumers())
