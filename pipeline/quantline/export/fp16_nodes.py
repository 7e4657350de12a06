"""Lets single nodes of a float32 graph compute in float16."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from quantline.graph.editing import Builder, constant, take_over
from quantline.graph.operands import formal_at

_LARGEST = float(np.finfo(np.float16).max)


def float16_positions(node: ir.Node, opset: int) -> list[int]:
    """Return the inputs that share the result's type; none if the node cannot compute in fp16."""
    if node.domain != "" or not onnx.defs.has(node.op_type) or not node.outputs:
        return []
    schema = onnx.defs.get_schema(node.op_type, opset)
    result = schema.outputs[0]
    if node.outputs[0].dtype != ir.DataType.FLOAT or "tensor(float16)" not in result.types:
        return []
    positions = [
        position
        for position, value in enumerate(node.inputs)
        if value is not None and formal_at(schema.inputs, position).type_str == result.type_str
    ]
    arrays = [array for p in positions if (array := constant(node.inputs[p])) is not None]
    return [] if any(np.abs(a).max(initial=0) > _LARGEST for a in arrays) else positions


def compute_in_float16(nodes: Sequence[ir.Node], builder: Builder) -> None:
    """Convert the nodes and their constants to fp16, with no Cast between neighbours."""
    in_fp16: dict[ir.Value, ir.Value] = {}
    opset = builder.graph.opset_imports[""]
    for node in nodes:
        for position in float16_positions(node, opset):
            value = node.inputs[position]
            assert value is not None
            if value not in in_fp16:
                name, array = f"{value.name}_float16", constant(value)
                in_fp16[value] = (
                    builder.op("Cast", [value], name, to=ir.DataType.FLOAT16)
                    if array is None
                    else builder.constant(name, array.astype(np.float16))
                )
            node.replace_input_with(position, in_fp16[value])
        formal = onnx.defs.get_schema(node.op_type, opset).outputs
        for position, result in enumerate(node.outputs):
            if formal_at(formal, position).type_str == formal[0].type_str:
                cast = builder.node("Cast", [None], f"{result.name}_float16", to=ir.DataType.FLOAT)
                take_over(result, cast.outputs[0])
                result.type = ir.TensorType(ir.DataType.FLOAT16)
                cast.replace_input_with(0, result)
                in_fp16[cast.outputs[0]] = result
