"""Counts each node's multiply-accumulates."""

from collections.abc import Mapping, Sequence
from math import prod

import onnx_ir as ir

from quantline.graph.control_flow import is_entry
from quantline.graph.editing import Builder, activations_of, attribute, is_op, name_of

Shape = Sequence[int]
Shapes = Mapping[str, Shape]
_LIST_MAKERS = ("SequenceConstruct", "SequenceErase", "SequenceInsert", "SplitToSequence", "Loop")
_STANDARD = ("Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN", "Einsum")
# Each operator that multiplies, of ONNX or of onnxruntime, and the one that it is counted like.
_COUNTED_LIKE = {
    op_type: like
    for like, others in {
        "Conv": "ConvInteger DeformConv FusedConv NhwcConv NhwcFusedConv QLinearConv",
        "ConvTranspose": "ConvTransposeWithDynamicPads",
        "Gemm": "FusedGemm QGemm",
        "MatMul": "DynamicQuantizeMatMul MatMulBnb4 MatMulFpQ4 MatMulInteger MatMulInteger16 "
        "MatMulIntegerToFloat MatMulNBits QLinearMatMul",
        "FusedMatMul": "TransposeMatMul",
        "LSTM": "DynamicQuantizeLSTM GRU RNN",
        "Attention": "GroupQueryAttention MultiHeadAttention QAttention",
        "Einsum": "",
    }.items()
    for op_type in (like, *others.split())
}
PRODUCTS = frozenset(_COUNTED_LIKE)
INTEGER_PRODUCTS = (
    *("ConvInteger", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulInteger"),
    *("MatMulInteger16", "MatMulIntegerToFloat", "QAttention", "QGemm", "QLinearConv"),
    "QLinearMatMul",
)


def with_shape_outputs(model: ir.Model) -> tuple[ir.Model, dict[str, str]]:
    """Return a copy that also computes each tensor's shape, and the names of those shapes."""
    model = model.clone()
    builder, names = Builder(model), {}
    for value in activations_of(model.graph):
        maker = value.producer()
        makes_list = maker is not None and maker.op_type in _LIST_MAKERS
        if is_entry(maker) and value.index() == 0:  # a body's marker is no tensor
            continue
        if value.name and (isinstance(value.type, ir.TensorType) or not (value.type or makes_list)):
            names[value.name] = name_of(builder.op("Shape", [value], f"{value.name}_shape"))
    return model, names


def count_macs(model: ir.Model, shapes: Shapes) -> dict[str, int]:
    """Count what a search can move, for one sample: standard products outside nested bodies."""

    def count(node: ir.Node) -> int:
        inputs, outputs = (
            [shapes[name] for name in map(name_of, side) if name in shapes]
            for side in (node.inputs, node.outputs)
        )
        if not outputs:  # its branch was not taken
            return 0
        return product_macs(node.op_type, inputs, outputs, attribute(node, "equation", ""))

    return {name_of(node): count(node) for node in model.graph if is_op(node, *_STANDARD)}


def product_macs(
    op_type: str, inputs: Sequence[Shape], outputs: Sequence[Shape], equation: str = ""
) -> int:
    """Count one call of an operator among `PRODUCTS`. Only an Einsum has an `equation`."""
    like, first = _COUNTED_LIKE[op_type], inputs[0]
    if like == "Einsum":
        return _einsum_macs(equation, inputs)
    second = inputs[3 if op_type == "QLinearConv" else 1]
    if like == "LSTM":
        return prod(first[:2]) * (prod(second) + prod(inputs[2]))
    if like == "ConvTranspose":
        return prod(first) * prod(second[1:])
    if like == "Attention":
        return projection_macs(inputs) + _score_macs(inputs, outputs)
    result = outputs[0]
    if like == "Conv":
        return prod(result) * prod(second[1:])
    if like == "Gemm":
        return prod(first) * result[-1]
    if like == "FusedMatMul" and min(len(first), len(second)) > 1:  # either may be transposed
        return max(prod(first) * result[-1], prod(second) * result[-2])
    return prod(result) * first[-1]


def projection_macs(inputs: Sequence[Shape]) -> int:
    """Count the product with which onnxruntime's Attention makes its queries, keys and values."""
    return prod(inputs[0][:-1]) * prod(inputs[1]) if len(inputs[1]) == 2 else 0


def _score_macs(inputs: Sequence[Shape], outputs: Sequence[Shape]) -> int:
    """Each value of the result meets every key once, and so does each value of the queries."""
    caches = [shape for shape in outputs[1:] if len(shape) > 3]
    has_keys = len(inputs[1]) > 2
    keys = (caches[0] if caches else inputs[has_keys])[-2]
    return (prod(outputs[0]) + prod(inputs[0] if has_keys else outputs[0])) * keys


def _einsum_macs(equation: str, inputs: Sequence[Shape]) -> int:
    """Multiply the sizes of all distinct axes."""
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    sizes: dict[str, int] = {}
    for term, shape in zip(terms, inputs, strict=True):
        head, _, tail = term.partition("...")
        end = len(shape) - len(tail)
        sizes |= zip(head + tail, [*shape[: len(head)], *shape[end:]], strict=True)
        sizes["..."] = max(sizes.get("...", 1), prod(shape[len(head) : end]))
    return prod(sizes.values()) if len(terms) > 1 else 0
