"""Removes the arithmetic on sizes that exporters put around a Reshape.

A decoder has hundreds of such nodes, which run again for every token.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantline.graph.editing import (
    Builder,
    attribute,
    constant,
    is_op,
    made_by,
    operand,
    record_absorbed,
    sole_consumer,
    take_over,
)
from quantline.graph.layers import as_layer
from quantline.graph.standardize import opset_of
from quantline.prepare.passes.formula import Formula

Size = int | tuple[ir.Value, int]  # a number, or the size of a tensor's axis


def simplify_reshapes(model: ir.Model) -> None:
    builder = Builder(model)
    for node in [node for node in model.graph if is_op(node, "Gemm")]:
        _as_matmul(Formula(builder, node, opset_of(model)))
    for node in [node for node in model.graph if is_op(node, "Reshape")]:
        _fix_shape(node, builder)
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)


def _as_matmul(f: Formula) -> None:
    """GPT-2 flattens the rows for a Gemm, and then restores them. A MatMul needs neither."""
    gemm, layer = f.node, as_layer(f.node)
    before, after = made_by(f.x, "Reshape"), sole_consumer(gemm.outputs[0])
    if not (layer and layer.regular and before and after and is_op(after, "Reshape")):
        return
    source, sizes = before.inputs[0], _sizes(after.inputs[1])
    if source is None or not source.shape or not sizes or source.shape[-1] != layer.input_channels:
        return
    rows = [_size_of(source, axis) for axis in range(len(source.shape) - 1)]
    if sizes[:-1] != rows or sizes[-1] not in (layer.channels, -1):
        return
    result = f("MatMul", source, layer.rows().T if layer.axis == 0 else gemm.inputs[1])
    product = result.producer()
    assert product is not None
    take_over(after.outputs[0], f("Add", result, gemm.inputs[2]) if operand(gemm, 2) else result)
    f.builder.graph.remove([after, gemm], safe=True)
    product.name = gemm.name
    record_absorbed(product, [gemm, before, after])


def _fix_shape(node: ir.Node, builder: Builder) -> None:
    """A size of 0 means that of the input's same axis."""
    source, shape = node.inputs
    sizes = None if constant(shape) is not None else _sizes(shape)
    if not (source and sizes) or 0 in sizes:
        return
    own = [0 if size == (source, axis) else size for axis, size in enumerate(sizes)]
    if all(isinstance(size, int) for size in own):
        node.replace_input_with(1, builder.constant(f"{node.name}_shape", np.array(own, np.int64)))
        node.attributes.pop("allowzero", None)


def _size_of(value: ir.Value, axis: int) -> Size:
    size = value.shape[axis] if value.shape is not None else None
    return size if isinstance(size, int) and size > 0 else (value, axis)


def _sizes(value: ir.Value | None) -> list[Size] | None:
    """Return what a vector of sizes holds, if it is only picked from shapes and constants."""
    if (array := constant(value)) is not None:
        return array.ravel().tolist() if array.dtype == np.int64 and array.ndim < 2 else None
    node = made_by(value, "Concat", "Gather", "Shape", "Slice", "Squeeze", "Unsqueeze")
    if node is None or (source := node.inputs[0]) is None:
        return None
    if node.op_type == "Shape":
        axes = range(len(source.shape or ()))[attribute(node, "start") : attribute(node, "end")]
        return [_size_of(source, axis) for axis in axes] or None
    parts = [sizes for sizes in map(_sizes, node.inputs) if sizes]
    if len(parts) < len(node.inputs):
        return None
    if node.op_type == "Concat":
        return [size for part in parts for size in part]
    numbers = [size for part in parts[1:] for size in part if isinstance(size, int)]
    if len(numbers) < sum(map(len, parts[1:])):
        return None
    if node.op_type == "Gather":
        return [parts[0][index] for index in numbers]
    if node.op_type == "Slice":  # start, end, axis, step
        is_plain = len(numbers) == len(parts) - 1 >= 2 and numbers[3:] in ([], [1])
        return parts[0][numbers[0] : numbers[1]] if is_plain else None
    return parts[0] if len(parts[0]) == 1 else None
