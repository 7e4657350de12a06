"""The bounds between the power-of-two scales around one node."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from quantline.targets.schema import Shifts

RESULT = -1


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


def operator_bounds(
    op_type: str, inputs: Sequence[int], result: int, shifts: Shifts
) -> list[Bound]:
    finest, coarsest = inputs.index(max(inputs)), inputs.index(min(inputs))
    if op_type == "Add":
        gap = max(inputs) - min(inputs)
        return [
            Bound("shift between its inputs", gap, 0, shifts.add_inputs, None, finest),
            Bound("shift to its result", min(inputs) - result, *shifts.add, RESULT, coarsest),
        ]
    if op_type == "Mul":
        return [Bound("shift to its result", sum(inputs) - result, *shifts.mul, RESULT, finest)]
    if op_type == "HardSigmoid":
        return [Bound("input position", inputs[0], *shifts.gate_input, None, 0)]
    return []


def layer_bound(product: int, result: int, shifts: Shifts) -> Bound:
    """Bound a layer's output shift. `product` is its input's position plus its weight's."""
    return Bound("shift to its result", product - result, *shifts.layer, RESULT)


def bias_bound(product: int, result: int, bias: int, shifts: Shifts) -> Bound:
    lowest = min(0, product - result - shifts.layer[1])
    return Bound("shift of its bias", product - bias, lowest, shifts.bias)
