"""A model's inputs, and the checks that it is a float model we can work on."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.graph.editing import attribute, is_op, name_of
from quantline.graph.positions import position_count
from quantline.graph.qdq import is_dequantizer, is_quantizer
from quantline.signature import InputSpec

_INTEGER_OPS = ("QLinear", "DynamicQuantize", "QGemm", "QAttention")
_INTEGER_SUFFIXES = ("Integer", "IntegerToFloat", "NBits")


def declared_inputs(model: ir.Model, path: Path) -> list[InputSpec]:
    specs = []
    for value in model.graph.inputs:
        if value.is_initializer():
            continue
        if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING:
            raise QuantlineError(
                f"The input {value.name!r} of {shown(path)} is not a numeric tensor. "
                "Export the model without the part that builds its tensors."
            )
        shape = None
        if value.shape is not None:
            shape = tuple(n if isinstance(n, int) and n > 0 else None for n in value.shape)
        dtype = value.type.dtype.numpy()
        rows, positions = _table_rows(value), position_count(value)
        specs.append(InputSpec(name_of(value), dtype, shape, table_rows=rows, positions=positions))
    if not specs:
        raise QuantlineError(f"{shown(path)} has no inputs. Export it with its inputs.")
    return specs


def symbolic_axes(model: ir.Model) -> dict[str, list[str | None]]:
    """Return the names of each input's dynamic axes."""
    return {
        name_of(value): [None if isinstance(n, int) else n.value for n in value.shape or ()]
        for value in model.graph.inputs
    }


def _table_rows(value: ir.Value) -> int | None:
    counts = []
    for node, position in value.uses():
        if is_op(node, "Gather") and position == 1 and (table := node.inputs[0]) and table.shape:
            counts.append(table.shape[attribute(node, "axis", 0)])
        elif position == 0 and is_op(node, "Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
            counts.append(_table_rows(node.outputs[0]) or 0)
    return min((count for count in counts if isinstance(count, int) and count), default=None)


def is_integer_operator(node: ir.Node) -> bool:
    """Tell whether the node is an integer operator such as QLinearConv, not a QDQ float one."""
    return node.op_type.startswith(_INTEGER_OPS) or node.op_type.endswith(_INTEGER_SUFFIXES)


def quantized_node(model: ir.Model) -> ir.Node | None:
    for node in model.graph.all_nodes():
        if is_quantizer(node) or is_dequantizer(node) or is_integer_operator(node):
            return node
    return None


def is_quantized(model: ir.Model) -> bool:
    """Tell whether it has quantized nodes, or 8-bit weights that are cast to float."""
    return _reads_bytes(model, "Cast", "Gather") or quantized_node(model) is not None


def has_weights_to_fold(model: ir.Model) -> bool:
    """Tell whether it has 8-bit weights that a runtime converts when it loads the model."""
    return _reads_bytes(model, "Cast", "Transpose")


def _reads_bytes(model: ir.Model, *op_types: str) -> bool:
    sources = (node.inputs[0] for node in model.graph.all_nodes() if is_op(node, *op_types))
    stored = (value for value in sources if value and value.is_initializer())
    return any(v.dtype == ir.DataType.INT8 and len(v.shape or ()) > 1 for v in stored)


def require_float32(model: ir.Model, path: Path) -> None:
    if node := quantized_node(model):
        raise QuantlineError(
            f"{shown(path)} is already quantized: it has a {node.op_type} node. Give the float "
            "model that it was made from; or, if it was trained with Q/DQ pairs, keep their "
            "scales with calibration_type: load."
        )
    weights = {value.dtype for value in model.graph.initializers.values() if _is_weight(value)}
    if weights and ir.DataType.FLOAT not in weights:
        kinds = ", ".join(sorted(str(dtype).lower() for dtype in weights))
        raise QuantlineError(f"{shown(path)} has {kinds} weights. Export it in float32.")


def _is_weight(value: ir.Value) -> bool:
    is_float = value.dtype is not None and value.dtype.is_floating_point()
    return is_float and value.shape is not None and len(value.shape) > 1


def fix_shapes(model: ir.Model, specs: Sequence[InputSpec]) -> None:
    """Give the inputs their configured sizes, and forget inner shapes, which may be stale."""
    by_name = {spec.name: spec for spec in specs}
    for value in model.graph.inputs:
        shape = by_name[name].shape if (name := name_of(value)) in by_name else None
        if shape is not None:
            old = value.shape or [None] * len(shape)
            symbolic = [None if isinstance(size, int) else size for size in old]
            value.shape = ir.Shape([size or dim for size, dim in zip(shape, symbolic, strict=True)])
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None
            elif value.shape is not None:  # some exporters write -1 for a dynamic axis
                value.shape = ir.Shape([None if size == -1 else size for size in value.shape])
