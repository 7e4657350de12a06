"""Finds the attention scores of a graph: the products of queries and keys."""

import onnx_ir as ir

from quantline.graph.editing import constant, is_op, name_of

_BEFORE_SOFTMAX = ("Add", "Div", "Mul", "Reshape", "Sub", "Where")  # scaling and masking


def find_score_products(model: ir.Model) -> dict[str, ir.Node]:
    """Return the MatMuls of two float32 activations whose result only a Softmax reads."""
    return {
        name_of(node): node
        for node in model.graph
        if is_op(node, "MatMul")
        and all(v and v.dtype == ir.DataType.FLOAT and constant(v) is None for v in node.inputs)
        and _ends_in_softmax(node)
    }


def _ends_in_softmax(node: ir.Node) -> bool:
    while True:
        readers = [reader for reader in node.outputs[0].consumers() if not is_op(reader, "Shape")]
        if len(readers) != 1 or not is_op(node := readers[0], *_BEFORE_SOFTMAX):
            return len(readers) == 1 and is_op(readers[0], "Softmax")
