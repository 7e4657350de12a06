"""Folds y = a·x + b, with constant a and b for each channel, into the layer beside it.

That covers batch normalization, and Mul, Div, Add and Sub with a constant. onnxscript 0.7.2's
rules rename the layer, skip one with a shared weight, and fold no per-channel Mul or Add.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import (
    Builder,
    attribute,
    constant,
    is_op,
    operand,
    record_absorbed,
    sole_consumer,
    take_over,
)
from quantline.graph.layers import Layer, as_layer
from quantline.prepare.passes.matching import scalar
from quantline.signature import Array

# Factors further apart than this probably equalize the input's channels, which helps int8.
_MAX_INPUT_SPREAD = 4


class Affine(NamedTuple):
    source: ir.Value
    factor: Array
    shift: Array


def fold_affine(model: ir.Model) -> None:
    builder = Builder(model)
    for node in list(model.graph):
        if is_op(node, "Gemm"):
            _plain_gemm(node, builder)
        while (layer := _foldable(node)) and _fold_follower(layer, builder):
            pass
    for node in list(model.graph):
        while (layer := _foldable(node)) and _fold_leader(layer, builder):
            pass


def _foldable(node: ir.Node) -> Layer | None:
    layer = as_layer(node) if node.graph is not None else None
    if layer is None or not layer.regular:
        return None
    return None if node.op_type == "ConvTranspose" and layer.groups > 1 else layer


def _plain_gemm(node: ir.Node, builder: Builder) -> None:
    """Move alpha and beta into the constants, and give the bias one value a channel."""
    layer = as_layer(node)
    if layer is None or layer.regular:
        return
    if (alpha := attribute(node, "alpha", 1)) != 1:
        layer.set_rows(layer.rows() * alpha, builder)
        del node.attributes["alpha"]
    bias = constant(operand(node, 2))
    if bias is None or bias.size != np.atleast_1d(bias).shape[-1]:
        return
    if bias.size in (1, layer.channels):
        bias = np.broadcast_to(bias.reshape(-1) * attribute(node, "beta", 1), layer.channels)
        node.replace_input_with(2, builder.float32(f"{layer.name}_bias", bias))
        node.attributes.pop("beta", None)


def _fold_follower(layer: Layer, builder: Builder) -> bool:
    output = layer.output
    follower = sole_consumer(output)
    affine = _as_affine(follower, layer, layer.channels) if follower else None
    if follower is None or affine is None or affine.source is not output:
        return False
    bias = affine.shift + (0 if layer.bias is None else layer.bias * affine.factor)
    if not _update(layer, layer.rows() * affine.factor[:, None], bias, builder):
        return False
    take_over(follower.outputs[0], output)
    _absorb(layer, follower)
    return True


def _fold_leader(layer: Layer, builder: Builder) -> bool:
    leader = layer.input.producer()
    if leader is None or sole_consumer(layer.input) is not layer.node:
        return False
    channels = layer.input_channels
    affine = _as_affine(leader, layer, channels)
    if affine is None or not (_is_scalar(leader) or _has_channels(affine.source, layer, channels)):
        return False
    # Zero padding stands for x = 0 after the shift, so moving the shift would change the borders.
    if affine.shift.any() and (layer.is_padded or layer.node.op_type == "ConvTranspose"):
        return is_op(leader, "Add") and _fold_factor_behind(layer, leader, affine, builder)
    if not _is_even(affine.factor):
        return False
    rows = layer.rows()
    shift = (rows * layer.spread(affine.shift)).sum(axis=1)
    bias = shift + (0 if layer.bias is None else layer.bias)
    if not _update(layer, rows * layer.spread(affine.factor), bias, builder):
        return False
    layer.node.replace_input_with(0, affine.source)
    _absorb(layer, leader)
    return True


def _fold_factor_behind(layer: Layer, add: ir.Node, shift: Affine, builder: Builder) -> bool:
    """Fold the factor past a shift that has to stay, by a·x + b = a·(x + b/a)."""
    producer = shift.source.producer()
    if producer is None or sole_consumer(shift.source) is not add:
        return False
    scale = _as_affine(producer, layer, layer.input_channels) if _is_scalar(producer) else None
    if scale is None or scale.shift.any() or not _is_even(scale.factor):
        return False
    moved = shift.shift / scale.factor
    is_uniform = (moved == moved[0]).all()
    moved = moved[0] if is_uniform else moved.reshape(-1, *[1] * (layer.weight.ndim - 2))
    layer.set_rows(layer.rows() * layer.spread(scale.factor), builder)
    add.replace_input_with(0, scale.source)
    add.replace_input_with(1, builder.constant(f"{add.name}_shift", np.asarray(moved)))
    _absorb(layer, producer)
    return True


def _is_scalar(node: ir.Node) -> bool:
    return any(scalar(value) is not None for value in node.inputs)


def _is_even(factor: Array) -> bool:
    return bool(0 < np.abs(factor).max() <= _MAX_INPUT_SPREAD * np.abs(factor).min())


def _has_channels(value: ir.Value, layer: Layer, channels: int) -> bool:
    """Tell whether the value has the layer's channels already, and is not broadcast to them."""
    shape, full = value.shape, layer.input.shape
    if shape is None or full is None or len(shape) != len(full):
        return False
    return bool(shape[layer.channel_axis] == channels)


def _update(layer: Layer, rows: Array, bias: Array, builder: Builder) -> bool:
    finite = np.isfinite(rows.astype(np.float32)).all() and np.isfinite(bias).all()
    if not finite or (bias.any() and layer.bias_slot is None):
        return False
    layer.set_rows(rows, builder)
    if bias.any() or layer.bias is not None:
        layer.set_float_bias(bias, builder)
    return True


def _absorb(layer: Layer, node: ir.Node) -> None:
    record_absorbed(layer.node, [node])
    assert node.graph is not None
    node.graph.remove(node, safe=True)


def _as_affine(node: ir.Node, layer: Layer, channels: int) -> Affine | None:
    shape = layer.output.shape
    rank = len(shape) if shape is not None else None
    if layer.node.op_type != "MatMul":
        rank = layer.weight.ndim
    if is_op(node, "BatchNormalization"):
        return _batch_norm(node) if layer.is_convolution or rank == 2 else None
    if not is_op(node, "Mul", "Div", "Add", "Sub"):
        return None
    first, second = map(constant, node.inputs)
    source, array = (node.inputs[0], second) if first is None else (node.inputs[1], first)
    if source is None or array is None or array.dtype != np.float32 or array.ndim > (rank or 1):
        return None
    padded = (1,) * ((rank or 1) - array.ndim) + array.shape
    if array.size != 1 and not array.size == padded[layer.channel_axis] == channels:
        return None
    vector = np.broadcast_to(array.reshape(-1), channels)
    one, zero = np.ones_like(vector), np.zeros_like(vector)
    if node.op_type == "Div":
        return Affine(source, 1 / vector, zero) if first is None and vector.all() else None
    if node.op_type == "Sub":
        return Affine(source, one, -vector) if first is None else Affine(source, -one, vector)
    return Affine(source, vector, zero) if node.op_type == "Mul" else Affine(source, one, vector)


def _batch_norm(node: ir.Node) -> Affine | None:
    arrays = [array for array in map(constant, node.inputs[1:]) if array is not None]
    source = node.inputs[0]
    if len(arrays) != 4 or source is None or attribute(node, "training_mode", 0):
        return None
    gamma, beta, mean, variance = arrays
    factor = gamma / np.sqrt(variance + np.float32(attribute(node, "epsilon", 1e-5)))
    return Affine(source, factor, beta - mean * factor)
