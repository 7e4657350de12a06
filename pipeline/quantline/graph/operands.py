"""Tells the float tensors that are data from the sizes and settings that must stay exact."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from quantline.graph.editing import all_initializers, constant, is_op, made_by

FLOAT = ir.DataType.FLOAT
_Formal = onnx.defs.OpSchema.FormalParameter
_TYPE_NAMES = {FLOAT: "float", ir.DataType.FLOAT16: "float16", ir.DataType.BFLOAT16: "bfloat16"}
# Operands of any float type that are not data.
_SETTINGS = {"Resize": (1, 2), "Dropout": (1,), "Pow": (1,), "OneHot": (0, 1), "Range": (0, 1, 2)}


def schema_of(node: ir.Node, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(node.op_type, opset) if node.domain == "" else None
    except onnx.defs.SchemaError:
        return None


def formal_at(formal: Sequence[_Formal], position: int) -> _Formal:
    return formal[min(position, len(formal) - 1)]  # the last one may be variadic


def accepts(formal: Sequence[_Formal], position: int, dtype: ir.DataType) -> bool:
    return f"tensor({_TYPE_NAMES[dtype]})" in formal_at(formal, position).types


def is_setting(node: ir.Node, position: int, opset: int) -> bool:
    schema = schema_of(node, opset)
    if schema is None or position in _SETTINGS.get(node.op_type, ()):
        return True
    return not accepts(schema.inputs, position, ir.DataType.FLOAT16)


def size_arithmetic(model: ir.Model) -> set[ir.Node]:
    """Return the nodes that compute with tensors' sizes alone. bfloat16 cannot even hold 257."""
    nodes: set[ir.Node] = set()
    for node in model.graph.all_nodes():
        varying = [v for v in node.inputs if v is not None and constant(v) is None]
        from_sizes = bool(varying) and all(value.producer() in nodes for value in varying)
        fills = is_op(node, "ConstantOfShape", "Expand", "Reshape", "Tile", "If", "Loop")
        arrays = map(constant, node.inputs)
        has_table = any(a is not None and a.ndim > 1 and a.dtype.kind == "f" for a in arrays)
        if is_op(node, "Shape", "Size") or (from_sizes and not (fills or has_table)):
            nodes.add(node)
    return nodes


def is_pixels(value: ir.Value) -> bool:
    """Tell whether the value is bytes that were cast to float, as an image input is."""
    cast = made_by(value, "Cast")
    source = cast.inputs[0] if cast else None
    return source is not None and source.dtype == ir.DataType.UINT8 and value.dtype == FLOAT


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def float_types(model: ir.Model) -> set[ir.DataType]:
    """Return the float types of the model's weights or, if it has none, of its inputs."""
    constants = all_initializers(model)
    weights = [value for value in constants if value.shape is not None and len(value.shape) > 1]
    for values in (weights, model.graph.inputs, constants, model.graph.outputs):
        if found := {v.dtype for v in values if v.dtype is not None and v.dtype in _TYPE_NAMES}:
            return found
    return set()
