"""Rewrites the nodes that move uint8 pixels about, for runtimes that do not compute with bytes."""

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import Builder, is_op, name_of, take_over
from quantline.graph.operands import FLOAT, is_pixels
from quantline.graph.qdq import grid_of, is_quantizer

_BYTES = ir.DataType.UINT8
_MOVES = (
    *("Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "Reshape", "Slice", "SpaceToDepth"),
    *("Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)


def _moves_bytes(node: ir.Node) -> bool:
    return is_op(node, *_MOVES) and node.outputs[0].dtype == _BYTES


def _data(node: ir.Node) -> list[tuple[int, ir.Value]]:
    data = node.inputs if node.op_type == "Concat" else node.inputs[:1]
    return [(position, value) for position, value in enumerate(data) if value]


def cast_bytes_first(model: ir.Model) -> None:
    """Move bytes as floats, so that uint8 is left only at the inputs and outputs."""
    builder, as_float = Builder(model), dict[ir.Value, ir.Value]()

    def real(value: ir.Value) -> ir.Value:
        if value not in as_float:
            maker = value.producer()
            source = maker.inputs[0] if maker and is_op(maker, "Cast") else None
            if source is not None and source.dtype == FLOAT:  # casting to bytes rounds down
                as_float[value] = builder.op("Floor", [source], f"{value.name}_float")
            else:
                as_float[value] = builder.op("Cast", [value], f"{value.name}_float", to=FLOAT)
            as_float[value].type, as_float[value].shape = ir.TensorType(FLOAT), value.shape
        return as_float[value]

    for node in list(model.graph):
        source = node.inputs[0] if node.inputs else None
        if _moves_bytes(node):
            for position, value in _data(node):
                node.replace_input_with(position, real(value))
            for result in node.outputs:
                cast = builder.node("Cast", [None], f"{result.name}_bytes", to=_BYTES)
                take_over(result, cast.outputs[0])
                result.type, as_float[cast.outputs[0]] = ir.TensorType(FLOAT), result
                cast.replace_input_with(0, result)
        elif is_op(node, "Cast") and source and source.dtype == _BYTES and source.producer():
            node.replace_input_with(0, real(source))
            if node.outputs[0].dtype == FLOAT:
                node.op_type = "Identity"
                node.attributes.clear()
    model.graph.sort()


def bytes_as_quantized(model: ir.Model) -> None:
    """Read bytes as integers with the scale 1, so that each node stands between Q/DQ pairs."""
    nodes = [node for node in model.graph if _moves_bytes(node) or is_pixels(node.outputs[0])]
    if not nodes:
        return
    builder = Builder(model)
    unit = [builder.float32("byte_scale", 1), builder.constant("byte_zero", np.array(0, np.uint8))]
    for node in nodes:
        if node.op_type == "Cast":
            _dequantize_in_place_of(node, unit)
            continue
        for position, value in _data(node):
            real = builder.op("DequantizeLinear", [value, *unit], f"{value.name}_real")
            node.replace_input_with(position, real)
        for result in node.outputs:
            quantizer = builder.node("QuantizeLinear", [None, *unit], f"{name_of(result)}_real")
            take_over(result, quantizer.outputs[0])
            result.type = ir.TensorType(FLOAT)
            quantizer.replace_input_with(0, result)
    model.graph.sort()


def _dequantize_in_place_of(cast: ir.Node, unit: list[ir.Value]) -> None:
    source = cast.inputs[0]
    assert source is not None
    cast.op_type = "DequantizeLinear"
    cast.attributes.clear()
    cast.resize_inputs(3)
    for position, value in enumerate(unit, 1):
        cast.replace_input_with(position, value)
    for reader in cast.outputs[0].consumers():
        is_needless = is_quantizer(reader) and grid_of(reader).same_as(grid_of(cast))
        if is_needless and not reader.outputs[0].is_graph_output():
            reader.outputs[0].replace_all_uses_with(source)
