"""Gives a model that was exported for one sample a batch of several."""

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import Builder, attribute, constant, is_op, name_of, operand
from quantline.graph.standardize import infer_shapes

_SIZE_OPERANDS = {"Reshape": 1, "Resize": 3}


def set_batch(model: ir.Model, batch: int) -> None:
    """Rewrite the constants in which exporters bake a batch of 1. Check the result by running it.

    The model's inputs must have the shapes of one sample.
    """
    infer_shapes(model)
    builder, batched = Builder(model), set(model.graph.inputs)
    for node in model.graph:
        if is_op(node, "Shape", "Size") or not batched.intersection(node.inputs):
            continue
        batched.update(node.outputs)
        if is_op(node, *_SIZE_OPERANDS):
            _scale_sizes(node, _SIZE_OPERANDS[node.op_type], batch, builder)
        elif is_op(node, "Concat") and attribute(node, "axis") != 0:
            _repeat_constants(node, batched, batch, builder)
    for value in batched:
        is_interface = value.is_graph_input() or value.is_graph_output()
        if not is_interface or value.shape is None:
            value.shape = None
        elif len(value.shape):
            first, *rest = value.shape
            value.shape = ir.Shape([first * batch if isinstance(first, int) else None, *rest])
    model.graph.sort()


def _scale_sizes(node: ir.Node, position: int, batch: int, builder: Builder) -> None:
    sizes = constant(operand(node, position))
    if sizes is not None and sizes.size and sizes[0] > 0 and "axes" not in node.attributes:
        scaled = np.array([sizes[0] * batch, *sizes[1:]], np.int64)
        node.replace_input_with(position, builder.constant(f"{node.name}_sizes", scaled))


def _repeat_constants(node: ir.Node, batched: set[ir.Value], batch: int, builder: Builder) -> None:
    """Repeat a Concat's constants, such as a class token, for each sample."""
    for position, value in enumerate(node.inputs):
        array = constant(value)
        if value not in batched and array is not None and array.ndim > 1:
            repeated = builder.constant(f"{name_of(value)}_batch", np.concatenate([array] * batch))
            node.replace_input_with(position, repeated)
