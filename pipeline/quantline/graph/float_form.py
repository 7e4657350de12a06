"""The float model behind a quantized one, to be timed where the real one is not at hand."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantline.graph.editing import (
    Builder,
    is_op,
    made_by,
    name_of,
    operand,
    remove_if_unused,
    sole_consumer,
    take_over,
)
from quantline.graph.interface import is_integer_operator
from quantline.graph.qdq import along, grid_of, is_dequantizer, is_quantizer, known, real_values

_FLOAT_PRODUCTS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}
_BEFORE_RELU = ("Add", "Conv", "ConvTranspose", "Gemm", "MatMul")


def float_form(model: ir.Model) -> ir.Model | None:
    """Return a copy of a standardized model with real weights, and no rounding between nodes.

    Inputs and outputs keep their types. Return None for an operator such as QLinearConv.
    """
    model = model.clone()
    builder = Builder(model)
    for graph in list(model.graphs()):
        for node in list(graph):
            if is_dequantizer(node):
                _undo_rounding(node, builder.within(graph))
            elif is_op(node, *_FLOAT_PRODUCTS):
                _undo_dynamic_product(node, builder.within(graph))
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    for graph in model.graphs():  # that pass leaves the weights of subgraphs
        for value in list(graph.initializers.values()):
            remove_if_unused(value)
    return None if any(map(is_integer_operator, model.graph.all_nodes())) else model


def _undo_rounding(node: ir.Node, builder: Builder) -> None:
    grid, result, integers = grid_of(node), node.outputs[0], node.inputs[0]
    if pad := made_by(integers, "Pad"):  # a first layer's input may gain a channel as integers
        integers = pad.inputs[0]
    quantizer = integers.producer() if integers else None
    if grid.scale is not None and (real := real_values(grid, np.float32)) is not None:
        weight = builder.constant(f"{result.name}_real", real.astype(grid.scale.dtype))
        _replace(result, weight, builder)
    elif quantizer and is_quantizer(quantizer) and (source := quantizer.inputs[0]):
        lowest = {"int8": -(2**7), "int16": -(2**15)}.get(grid.dtype, 0)
        starts_at_zero = "int" in grid.dtype and (grid.zero_point == lowest).all()
        # A grid that starts at 0 does the work of a Relu, so quantizers drop that node.
        if starts_at_zero and made_by(source, *_BEFORE_RELU):
            source = _rectified(source, builder)
        if pad:
            if len(pad.inputs) > 2 or pad.attributes:
                return
            source = builder.op("Pad", [source, pad.inputs[1]], f"{result.name}_real")
        _replace(result, source, builder)


def _rectified(value: ir.Value, builder: Builder) -> ir.Value:
    """Return the value's Relu. All its readers share one, or a runtime could not fuse it."""
    relus = (n for n in value.consumers() if is_op(n, "Relu") and n.graph is builder.graph)
    relu = next(relus, None) or builder.node("Relu", [value], f"{value.name}_relu")
    return relu.outputs[0]


def _undo_dynamic_product(node: ir.Node, builder: Builder) -> None:
    """Turn scales × Cast(product of integers) into the product of the real operands."""
    quantizer = made_by(node.inputs[0], "DynamicQuantizeLinear")
    cast = sole_consumer(node.outputs[0])
    scaled = sole_consumer(cast.outputs[0]) if cast and is_op(cast, "Cast") else None
    if not (quantizer and scaled and is_op(scaled, "Mul")):
        return
    scales = next(filter(None, (made_by(value, "Mul") for value in scaled.inputs)), None)
    if scales is None or quantizer.outputs[1] not in scales.inputs:
        return
    scale = known(scales.inputs[scales.inputs[0] is quantizer.outputs[1]])
    stored, name = known(node.inputs[1]), name_of(node)
    if stored is not None and scale is not None:
        axis, zero_point = -1 if node.op_type == "MatMulInteger" else 0, known(operand(node, 3))
        steps = stored.astype(np.float32)
        if zero_point is not None:
            steps -= along(zero_point, axis, stored.ndim)
        second: ir.Value | None = builder.float32(
            f"{name}_weight", steps * along(scale, axis, stored.ndim)
        )
    elif rounding := made_by(node.inputs[1], "QuantizeLinear", "DynamicQuantizeLinear"):
        second = rounding.inputs[0]
    else:
        return
    product = builder.node(_FLOAT_PRODUCTS[node.op_type], [quantizer.inputs[0], second], name)
    product.attributes.update(node.attributes)
    _replace(scaled.outputs[0], product.outputs[0], builder)


def _replace(old: ir.Value, new: ir.Value, builder: Builder) -> None:
    if old.is_graph_output():  # `new` may be an input, or another output
        take_over(old, builder.op("Identity", [new], f"{old.name}_rounded"))
    else:
        old.replace_all_uses_with(new)
