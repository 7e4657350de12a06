"""Applies the factors of cross-layer equalization and SmoothQuant to a float graph."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantline.files import digest
from quantline.graph.editing import Builder, constant, name_of
from quantline.graph.layers import Layer, as_layer
from quantline.graph.saturation import OPEN, clamp_bounds, self_gate
from quantline.quantize.equalization.chains import Chain, find_chains, gated_input
from quantline.signature import Array


@dataclass(frozen=True)
class Derived:
    """How a tensor follows from one that the model had before equalization."""

    source: str
    factors: Array | None = None  # shaped to divide it
    axis: int = 1  # of the channels
    ceiling: float = math.inf  # of a Clip, which is not scaled
    is_gate: bool = False  # of a hard-swish

    @property
    def key(self) -> str:
        return digest(self.source, None if self.factors is None else self.factors.tolist())

    def __call__(self, source: Array) -> Array:
        if self.is_gate:
            return np.asarray(np.clip(source / 6 + 0.5, 0, 1))
        result = source if self.factors is None else source / self.factors
        return result if self.ceiling == math.inf else np.minimum(result, self.ceiling)


@dataclass(frozen=True)
class Equalized:
    model: ir.Model
    # For each equalized tensor, those that are new or whose values differ with it.
    changed: dict[str, dict[str, Derived]]


def equalize(model: ir.Model, factors: Mapping[str, Sequence[float]]) -> Equalized:
    """Return a copy with the same outputs and names, in which the tensors are divided."""
    if not factors:
        return Equalized(model, {})
    model = model.clone()
    builder, chains = Builder(model), find_chains(model)
    changed = {
        name: _divide(chains[name], np.asarray(values, np.float32), builder)
        for name, values in sorted(factors.items())
    }
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    return Equalized(model, changed)


def _divide(chain: Chain, factors: Array, builder: Builder) -> dict[str, Derived]:
    tensor, reader = chain.tensor, chain.readers[0]
    shaped = factors.reshape(-1, *[1] * (reader.weight.ndim - 2))
    divided = Derived(name_of(chain.start), shaped, reader.channel_axis)
    changed = {name_of(chain.start): divided}
    if chain.source is None:
        inverse = builder.constant(f"{tensor.name}_equalizer", 1 / shaped)
        tensor = _like(tensor, builder.op("Mul", [tensor, inverse], f"{tensor.name}_equalized"))
        changed = {name_of(tensor): divided}
    elif isinstance(chain.source, Layer):
        layer = _current(chain.source)
        layer.set_rows(layer.rows() / factors[:, None], builder)
        if layer.bias is not None:
            layer.set_float_bias(layer.bias / factors, builder)
    else:
        _divide_constants(chain.source, shaped, builder)
    for node in chain.path:
        ceiling = min(divided.ceiling, (clamp_bounds(node) or OPEN)[1])
        divided = replace(divided, source=name_of(node.outputs[0]), ceiling=float(ceiling))
        changed[divided.source] = divided
        if node.op_type == "Add":
            _divide_constants(node, shaped, builder)
        elif node.op_type in ("HardSwish", "Mul"):
            changed |= _restore_gate(node, shaped, builder)
    if chain.source and (uses := chain.other_uses):
        scale = builder.constant(f"{tensor.name}_equalizer", shaped)
        restored = _like(tensor, builder.op("Mul", [tensor, scale], f"{tensor.name}_undivided"))
        changed[name_of(restored)] = Derived(name_of(tensor))
        for node, index in uses:
            node.replace_input_with(index, restored)
    for layer in map(_current, chain.readers):
        layer.set_rows(layer.rows() * layer.spread(factors), builder)
        layer.node.replace_input_with(0, tensor)
    return changed


def _like(model: ir.Value, new: ir.Value) -> ir.Value:
    new.type = ir.TensorType(ir.DataType.FLOAT)
    new.shape = model.shape
    return new


def _current(layer: Layer) -> Layer:
    """Read the layer again, as another chain may have changed its weights."""
    return as_layer(layer.node) or layer


def _divide_constants(node: ir.Node, factors: Array, builder: Builder) -> None:
    for index, value in enumerate(node.inputs):
        if (array := constant(value)) is not None:
            divided = builder.constant(f"{name_of(value)}_equalized", array / factors)
            node.replace_input_with(index, divided)


def _restore_gate(node: ir.Node, factors: Array, builder: Builder) -> dict[str, Derived]:
    """Undo the factors for the gate alone: x · gate(x) / s = (x/s) · gate((x/s) · s)."""
    x = node.inputs[0] if node.op_type == "HardSwish" else gated_input(node)
    assert x is not None
    gate = self_gate(x)
    scale = builder.constant(f"{x.name}_equalizer", factors)
    restored = _like(x, builder.op("Mul", [x, scale], f"{x.name}_restored"))
    if gate:
        gate[0].replace_input_with(0, restored)
        return {name_of(restored): Derived(name_of(x))}
    opening = builder.op("HardSigmoid", [restored], f"{x.name}_gate", alpha=1 / 6, beta=0.5)
    node.op_type = "Mul"
    node.resize_inputs(2)
    node.replace_input_with(1, _like(x, opening))
    return {
        name_of(restored): Derived(name_of(x)),
        name_of(opening): Derived(name_of(x), is_gate=True),
    }
