"""Counts each node's multiply-accumulates."""

import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from quantline.graph.editing import Builder, activations_of, attribute, is_op, name_of, operand

Shapes = Mapping[str, Sequence[int]]
_LIST_MAKERS = ("SequenceConstruct", "SequenceErase", "SequenceInsert", "SplitToSequence", "Loop")
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN", "Einsum")


def with_shape_outputs(model: ir.Model) -> tuple[ir.Model, dict[str, str]]:
    """Return a copy that also computes each tensor's shape, and the names of those shapes."""
    model = model.clone()
    builder, names = Builder(model), {}
    for value in activations_of(model.graph):
        makes_list = is_op(value.producer(), *_LIST_MAKERS)
        if value.name and (isinstance(value.type, ir.TensorType) or not (value.type or makes_list)):
            names[value.name] = name_of(builder.op("Shape", [value], f"{value.name}_shape"))
    return model, names


def count_macs(model: ir.Model, shapes: Shapes) -> dict[str, int]:
    """Count for one sample, leaving out the bodies of If, Loop and Scan."""
    return {name_of(node): _macs(node, shapes) for node in model.graph if is_op(node, *_PRODUCTS)}


def _macs(node: ir.Node, shapes: Shapes) -> int:
    if node.op_type == "Einsum":
        return _einsum_macs(node, shapes)
    first, second = (shapes[name_of(operand(node, index))] for index in (0, 1))
    if node.op_type in ("LSTM", "GRU", "RNN"):
        recurrent = shapes[name_of(operand(node, 2))]
        return math.prod(first[:2]) * (math.prod(second) + math.prod(recurrent))
    if node.op_type == "ConvTranspose":
        return math.prod(first) * math.prod(second[1:])
    outputs = math.prod(shapes[name_of(node.outputs[0])])
    if node.op_type == "Conv":
        return outputs * math.prod(second[1:])
    return outputs * first[0 if attribute(node, "transA", 0) else -1]


def _einsum_macs(node: ir.Node, shapes: Shapes) -> int:
    """Multiply the sizes of all distinct axes."""
    terms = attribute(node, "equation").replace(" ", "").partition("->")[0].split(",")
    sizes: dict[str, int] = {}
    for term, value in zip(terms, node.inputs, strict=True):
        shape = shapes[name_of(value)]
        head, _, tail = term.partition("...")
        end = len(shape) - len(tail)
        sizes |= zip(head + tail, [*shape[: len(head)], *shape[end:]], strict=True)
        sizes["..."] = max(sizes.get("...", 1), math.prod(shape[len(head) : end]))
    return math.prod(sizes.values()) if len(terms) > 1 else 0
