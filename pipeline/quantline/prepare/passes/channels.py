"""Follows a tensor's channels to the convolutions that mix them, and rearranges them there."""

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import Builder, is_op
from quantline.graph.layers import Layer, as_layer
from quantline.signature import Array

_EACH_CHANNEL_ALIKE = (
    *("Relu", "Clip", "LeakyRelu", "HardSwish", "Sigmoid"),
    *("MaxPool", "AveragePool", "GlobalAveragePool"),
)
_LANES = 16  # onnxruntime's fast depthwise kernels take a multiple of so many channels
_MOST_GROWTH = 1.4


def takes_any_channels(value: ir.Value, node: ir.Node) -> bool:
    """Tell whether weights can make up for another arrangement of the value's channels."""
    if node.graph is not value.graph or list(node.inputs).count(value) != 1:
        return False
    layer = _convolution(node) if node.inputs[0] is value else None
    if layer and layer.groups == 1:
        return True
    if not ((layer and layer.is_depthwise) or is_op(node, *_EACH_CHANNEL_ALIKE)):
        return False
    return len(node.outputs) == 1 and _readers_take_any_channels(node.outputs[0])


def rearrange_input(node: ir.Node, order: Array, builder: Builder) -> None:
    """Let the node read the channels in `order`, where −1 is a new one that it ignores."""
    layer = _convolution(node)
    if layer and layer.groups == 1:
        weight = builder.float32(f"{layer.name}_weight", _taken(layer.weight, order, axis=1))
        node.replace_input_with(1, weight)
        return
    if layer:
        node.attributes["group"] = ir.AttrInt64("group", order.size)
    _rearrange_result(node, order, builder)


def widen_depthwise(model: ir.Model) -> bool:
    """Add channels of zeros where a depthwise layer would miss its fast kernel for lack of them.

    Tell whether any were added.
    """
    builder, has_changed = Builder(model), False
    for node in model.graph:
        layer = _convolution(node)
        if not (layer and layer.groups == 1 and _readers_take_any_channels(node.outputs[0])):
            continue
        added = -layer.channels % _LANES
        is_cheap = layer.channels + added <= _MOST_GROWTH * layer.channels
        if added and is_cheap and _reaches_depthwise(node.outputs[0]):
            _rearrange_result(node, np.append(np.arange(layer.channels), [-1] * added), builder)
            has_changed = True
    return has_changed


def _rearrange_result(node: ir.Node, order: Array, builder: Builder) -> None:
    if layer := _convolution(node):
        weight, bias = layer.weight, layer.bias
        node.replace_input_with(1, builder.float32(f"{layer.name}_weight", _taken(weight, order)))
        if bias is not None:
            layer.set_float_bias(_taken(bias, order), builder)
    result = node.outputs[0]
    if result.shape is not None:
        result.shape = ir.Shape([result.shape[0], order.size, *result.shape[2:]])
    for reader in result.consumers():
        rearrange_input(reader, order, builder)


def _convolution(node: ir.Node) -> Layer | None:
    layer = as_layer(node) if is_op(node, "Conv") else None
    return layer if layer and layer.regular else None


def _readers_take_any_channels(value: ir.Value) -> bool:
    readers = value.consumers()
    return not value.is_graph_output() and all(takes_any_channels(value, n) for n in readers)


def _reaches_depthwise(value: ir.Value) -> bool:
    return any(
        layer.groups > 1 if (layer := _convolution(node)) else _reaches_depthwise(node.outputs[0])
        for node in value.consumers()
    )


def _taken(array: Array, order: Array, axis: int = 0) -> Array:
    zeros = np.zeros_like(array.take([0], axis))
    return np.concatenate([array, zeros], axis).take(order, axis)
