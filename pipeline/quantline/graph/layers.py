"""Layers: nodes with a constant weight, seen as a matrix with one row for each output channel."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from quantline.graph.control_flow import scope_text
from quantline.graph.editing import (
    Builder,
    attribute,
    constant,
    is_op,
    name_of,
    operand,
    sole_consumer,
)
from quantline.graph.large import is_heavy
from quantline.signature import Array

# Smaller tables tend to hold exact values, such as anchors, and save next to nothing.
_MIN_TABLE = (16, 8)
ALL_ROWS = slice(None)


@dataclass(frozen=True)
class Layer:
    """A convolution, matrix product or embedding lookup with a constant weight.

    `order` transposes the weight to output channels, then the kernel's order of summing.

    A regular layer computes `input · weight + bias` with one bias value a channel, or none.
    The bias of a MatMul is the constant of the Add behind it.
    """

    node: ir.Node
    weight_index: int
    order: tuple[int, ...]
    regular: bool = True
    bias_slot: tuple[ir.Node, int] | None = None

    @property
    def name(self) -> str:
        return name_of(self.node)

    @cached_property
    def weight(self) -> Array:
        weight = constant(self.node.inputs[self.weight_index])
        assert weight is not None
        return weight

    @property
    def axis(self) -> int:
        return self.order[0]

    @property
    def input(self) -> ir.Value:
        value = self.node.inputs[0 if self.weight_index else 1]
        assert value is not None
        return value

    @property
    def output(self) -> ir.Value:
        return (self.bias_slot[0] if self.bias_slot else self.node).outputs[0]

    @property
    def bias(self) -> Array | None:
        bias = constant(operand(*self.bias_slot)) if self.bias_slot else None
        return None if bias is None else bias.reshape(-1)

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type in ("Conv", "ConvTranspose")

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    @property
    def channels(self) -> int:
        repeats = self.groups if self.node.op_type == "ConvTranspose" else 1
        return int(self.weight.shape[self.axis]) * repeats

    @property
    def input_channels(self) -> int:
        repeats = self.groups if self.node.op_type == "Conv" else 1
        return int(self.weight.shape[self.order[-1]]) * repeats

    @property
    def is_depthwise(self) -> bool:
        return is_depthwise(self.node, self.node.op_type, self.weight)

    @property
    def is_padded(self) -> bool:
        same = attribute(self.node, "auto_pad", "NOTSET").startswith("SAME")
        return any(attribute(self.node, "pads", ())) or (same and max(self.weight.shape[2:]) > 1)

    @property
    def is_stack(self) -> bool:
        """Whether it multiplies an activation by a batch of matrices."""
        return self.node.op_type == "MatMul" and self.weight.ndim > 2

    @property
    def is_tied(self) -> bool:
        """Whether other products have its large weight, which fitting it to each would copy.

        Twins do not count, as they are fitted together.
        """
        return len(self._sharers) > 1 and not self._has_twins

    @property
    def twin_key(self) -> object:
        """What it has in common with layers that use its large weight alike, in other bodies."""
        return self.node.inputs[self.weight_index] if self._has_twins else self.node

    @property
    def _sharers(self) -> list[ir.Node]:
        stored = self.node.inputs[self.weight_index]
        readers = stored.consumers() if stored and is_heavy(self.weight) else ()
        return [node for node in readers if is_op(node, "Conv", "Gemm", "MatMul")]

    @property
    def _has_twins(self) -> bool:
        nodes = self._sharers
        forms = {(n.op_type, attribute(n, "transB", 0), attribute(n, "group", 1)) for n in nodes}
        is_apart = len({scope_text(name_of(node)) for node in nodes}) == len(nodes) > 1
        is_second = all(node.inputs[1] is self.node.inputs[self.weight_index] for node in nodes)
        return is_apart and is_second and len(forms) == 1 and self.node in nodes

    @cached_property
    def is_filter_bank(self) -> bool:
        """Whether it only sums with weights of 0 or more, so that a Log or Sqrt may follow."""
        return bool(self.weight.min() >= 0) and (self.bias is None or not self.bias.any())

    @property
    def is_plain_product(self) -> bool:
        """Whether `rows` multiply vectors of an activation, as GPTQ and equalization need."""
        is_transposed = self.node.op_type == "ConvTranspose"
        return (
            self.regular and not (is_transposed or self.is_tied) and self.input.const_value is None
        )

    @property
    def channel_axis(self) -> int:
        """The axis of the channels, in the input and the output alike."""
        return 1 if self.is_convolution else -1

    def rows(self, which: slice = ALL_ROWS) -> Array:
        moved = self.weight.transpose(self.order)[which]
        return moved.reshape(len(moved), -1)

    def from_rows(self, rows: Array) -> Array:
        moved = rows.reshape([self.weight.shape[axis] for axis in self.order])
        return moved.transpose(np.argsort(self.order))

    def spread(self, per_input_channel: Array) -> Array:
        """Give each element of `rows` the value of the input channel that it multiplies."""
        by_group = per_input_channel.reshape(self.groups, -1)
        taps = self.weight.size // self.channels // by_group.shape[1]
        tiled = np.tile(by_group, (1, taps))
        return tiled if self.groups == 1 else np.repeat(tiled, self.channels // self.groups, axis=0)

    def set_rows(self, rows: Array, builder: Builder) -> None:
        weight = builder.float32(f"{self.name}_weight", self.from_rows(rows))
        self.node.replace_input_with(self.weight_index, weight)

    def set_float_bias(self, bias: Array, builder: Builder) -> None:
        self.set_bias(builder.float32(f"{self.name}_bias", bias))

    def set_bias(self, bias: ir.Value) -> None:
        assert self.bias_slot is not None
        node, index = self.bias_slot
        node.resize_inputs(max(len(node.inputs), index + 1))
        node.replace_input_with(index, bias)


def find_layers(model: ir.Model) -> dict[str, Layer]:
    return {layer.name: layer for layer in map(as_layer, model.graph) if layer}


def as_layer(node: ir.Node) -> Layer | None:
    if not is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul", "Gather"):
        return None
    first, second = _float_weight(node, 0), _float_weight(node, 1)
    if node.op_type == "Gather":
        if first is None or first.ndim != 2 or attribute(node, "axis", 0) not in (0, -2):
            return None
        is_table = np.all(np.array(first.shape) >= _MIN_TABLE)
        return Layer(node, 0, (0, 1), regular=False) if is_table else None
    if second is None:
        on_left = node.op_type == "MatMul" and first is not None and first.ndim == 2
        return Layer(node, 0, (0, 1), regular=False) if on_left else None
    order = weight_order(node, node.op_type, second.ndim)
    if node.op_type == "MatMul":
        return Layer(node, 1, order, second.ndim == 2, _bias_add(node, second.shape[-1]))
    layer = Layer(node, 1, order, bias_slot=(node, 2))
    plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
    plain = plain and not attribute(node, "transA", 0)
    if plain and (operand(node, 2) is None or _is_bias(constant(operand(node, 2)), layer.channels)):
        return layer
    return Layer(node, 1, order, regular=False)


def weight_order(node: ir.Node, op_type: str, rank: int) -> tuple[int, ...]:
    """Return `Layer.order` for a weight that is the node's second input."""
    if op_type == "MatMul":
        return rank - 1, *range(rank - 1)
    if op_type == "Gemm":
        return (0, 1) if attribute(node, "transB", 0) else (1, 0)
    return (1, *range(2, rank), 0) if op_type == "ConvTranspose" else (0, *range(2, rank), 1)


def is_depthwise(node: ir.Node, op_type: str, weight: Array) -> bool:
    return op_type == "Conv" and weight.shape[:2] == (attribute(node, "group", 1), 1)


def _float_weight(node: ir.Node, index: int) -> Array | None:
    weight = constant(operand(node, index))
    usable = weight is not None and weight.dtype == np.float32 and weight.ndim > 1 and weight.size
    return weight if usable else None


def _is_bias(array: Array | None, channels: int) -> bool:
    return array is not None and array.shape == (channels,)


def _bias_add(matmul: ir.Node, channels: int) -> tuple[ir.Node, int] | None:
    add = sole_consumer(matmul.outputs[0])
    if add is not None and is_op(add, "Add"):
        for index, value in enumerate(add.inputs):
            if _is_bias(constant(value), channels):
                return add, index
    return None
