"""Finds where a layer's input can be divided by a factor for each channel.

The layers that read it take the factors into their weights. The division moves upstream, through
operators that act on each channel alone, into a layer, a norm or a Mul. Where it cannot, or where
it passes a gate such as hard-swish, the graph needs one more Mul, which costs time. So it does
where a skip connection also reads a depthwise layer's input, and needs it undivided.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import onnx_ir as ir

from quantline.graph.editing import attribute, constant, is_op, name_of, sole_consumer
from quantline.graph.layers import Layer, find_layers
from quantline.graph.saturation import clamp_bounds, self_gate

# f(x / s) = f(x) / s for any positive s
_HOMOGENEOUS = ("Relu", "LeakyRelu", "PRelu")
_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool")


@dataclass(frozen=True)
class Chain:
    """The `path` from a `source` to the layers that read it. Without a source, a Mul divides."""

    readers: list[Layer]
    source: Layer | ir.Node | None
    path: list[ir.Node]

    @property
    def tensor(self) -> ir.Value:
        return self.readers[0].input

    @property
    def start(self) -> ir.Value:
        if isinstance(self.source, Layer):
            return self.source.output
        return self.source.outputs[0] if self.source else self.tensor

    @property
    def is_gated(self) -> bool:
        return any(node.op_type in ("HardSwish", "Mul") for node in self.path)

    @property
    def has_ceiling(self) -> bool:
        return any(bounds and bounds[1] < math.inf for bounds in map(clamp_bounds, self.path))

    @property
    def needs_no_mul(self) -> bool:
        return self.source is not None and not (self.is_gated or self.other_uses)

    @property
    def other_uses(self) -> list[tuple[ir.Node, int]]:
        """Where nodes that cannot take the factors read the tensor."""
        layers = {layer.node for layer in self.readers}
        return [(node, index) for node, index in self.tensor.uses() if node not in layers]

    @property
    def layers(self) -> list[Layer]:
        return [*self.readers, self.source] if isinstance(self.source, Layer) else self.readers


def find_chains(model: ir.Model) -> dict[str, Chain]:
    """Return the chains, by the name of the tensor that their layers read."""
    layers = [layer for layer in find_layers(model).values() if layer.is_plain_product]
    by_output = {layer.output: layer for layer in layers}
    by_input: dict[ir.Value, list[Layer]] = defaultdict(list)
    for layer in layers:
        by_input[layer.input].append(layer)
    return {
        name_of(tensor): _trace(readers, by_output)
        for tensor, readers in by_input.items()
        if len({layer.channel_axis for layer in readers}) == 1 and readers[0].input_channels > 1
    }


def _trace(readers: list[Layer], by_output: dict[ir.Value, Layer]) -> Chain:
    reader, value = readers[0], readers[0].input
    inserted = Chain(readers, None, [])
    is_shared = len(value.uses()) > len(readers)
    if value.is_graph_output() or (is_shared and not all(one.is_depthwise for one in readers)):
        return inserted
    path: list[ir.Node] = []
    while (node := value.producer()) is not None:
        if layer := by_output.get(value):
            same = layer.channel_axis == reader.channel_axis
            fits = same and layer.channels == reader.input_channels
            return Chain(readers, layer, path) if fits else inserted
        if _takes_factors(node, reader) and not is_shared:
            return Chain(readers, node, path)
        if (upstream := _passes_factors(node, reader)) is None:
            break
        path.insert(0, node)
        value = upstream
    return inserted


def varying_input(node: ir.Node) -> ir.Value | None:
    """Return the one input that is no constant."""
    varying = [value for value in node.inputs if value is not None and constant(value) is None]
    return varying[0] if len(varying) == 1 else None


def gated_input(node: ir.Node) -> ir.Value | None:
    """Return x, if the node is the Mul of x · sigmoid(x)."""
    for value in node.inputs if is_op(node, "Mul") else ():
        gate = self_gate(value) if value is not None else None
        if gate and gate[1] is node and gate[0].op_type != "Mul":
            return value
    return None


def _takes_factors(node: ir.Node, reader: Layer) -> bool:
    if is_op(node, "LayerNormalization"):
        plain = attribute(node, "axis", -1) == -1 and varying_input(node) is node.inputs[0]
        return plain and not reader.is_convolution
    return is_op(node, "Mul") and varying_input(node) is not None


def _passes_factors(node: ir.Node, reader: Layer) -> ir.Value | None:
    if (gated := gated_input(node)) is not None:
        return gated
    source = varying_input(node)
    if source is None or sole_consumer(source) is not node:
        return None
    if is_op(node, "Add"):
        return source
    # A Clip from 0 passes too: scaled up, a channel still ends where quantizing would clip it.
    bounds = clamp_bounds(node)
    passes = is_op(node, "HardSwish", *_HOMOGENEOUS) or (bounds is not None and bounds[0] == 0)
    passes = passes or (is_op(node, *_POOLS) and reader.is_convolution)
    return source if passes and source is node.inputs[0] else None
