"""How much of a written model is quantized: its work, counted in a run, and its stored weights."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import onnx_ir as ir

from quantline.export.tflite.subgraph import Subgraph
from quantline.graph.editing import attribute, is_op, name_of
from quantline.graph.macs import INTEGER_PRODUCTS, PRODUCTS, Shape, product_macs, projection_macs
from quantline.graph.qdq import is_dequantizer
from quantline.graph.standardize import inline_functions
from quantline.runtime.profile import Call, kernel_calls
from quantline.signature import Feed

_LONG_VECTOR = 2**16  # a shorter one is a bias or a scale
_LONG_ATTRIBUTE = 256  # a shorter one holds settings
_ONNXRUNTIME_DOMAINS = ("", "com.microsoft", "com.microsoft.nchwc")
# Operators of other domains that look their constants up, or apply them value by value.
_WITHOUT_PRODUCTS = {
    "com.microsoft": (
        *("BiasAdd", "BiasSoftmax", "DequantizeLinear", "EmbedLayerNormalization"),
        *("GatherBlockQuantized", "QEmbedLayerNormalization", "QLinearAdd", "QLinearConcat"),
        *("QLinearMul", "QLinearWhere", "QuantizeLinear", "RotaryEmbedding"),
        *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
    ),
    "ai.onnx.ml": ("CategoryMapper", "Imputer", "LabelEncoder", "Scaler", "ZipMap"),
}
_UNCOUNTED_IN_TFLITE = re.compile("LSTM|RNN|SVDF|CONV_3D_TRANSPOSE|^(IF|WHILE)$")
_TFLITE_BITS = {"int4": 4, "int8": 8, "uint8": 8, "int16": 16, "float16": 16, "float32": 32}
_CONVERSIONS = ("Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Reshape", "Transpose")


@dataclass(frozen=True)
class Work:
    macs: Counter[str]  # by node of the main graph; "" has those of kernels that were fused anew
    integer_macs: int
    uncounted: list[str]  # the nodes that hold weights, but whose operator is unknown
    weights: Counter[int]  # how many are stored with each number of bits

    @property
    def counted_share(self) -> float:
        return self.integer_macs / (self.macs.total() or 1)

    @property
    def integer_share(self) -> float | None:
        return None if self.uncounted else self.counted_share

    def weight_share(self, most_bits: int) -> float | None:
        narrow = sum(count for bits, count in self.weights.items() if bits <= most_bits)
        return narrow / self.weights.total() if self.weights else None


def count_work(
    model: ir.Model, feed: Feed, libraries: Sequence[Path], integer_nodes: Collection[str] | None
) -> Work:
    """Count one run in onnxruntime, whose kernels tell what is integer.

    A model that is deployed elsewhere runs as written. Its integer products are those among
    `integer_nodes` whose factors are both dequantized.
    """
    model = model.clone()
    inline_functions(model)
    macs, in_integers = Counter[str](), 0
    owners: dict[ir.Node | None, str] = {
        inner: name_of(node) for node in model.graph for inner in _with_inner_nodes(node)
    }
    named = [node for node in model.graph.all_nodes() if node.name in (integer_nodes or ())]
    quantized = set(filter(_multiplies_integers, named))
    for call in filter(_is_product, kernel_calls(model, feed, libraries, integer_nodes is None)):
        equation = attribute(call.node, "equation", "") if call.node else ""
        count = product_macs(call.op_type, call.inputs, call.outputs, equation)
        macs[owners.get(call.node, "")] += count
        if call.op_type == "QAttention":  # its scores are float
            in_integers += projection_macs(call.inputs)
        elif call.op_type in INTEGER_PRODUCTS or call.node in quantized:
            in_integers += count
    uncounted = [name_of(node) for node in model.graph.all_nodes() if _is_uncounted(node)]
    return Work(macs, in_integers, uncounted, _weights_by_bits(model))


def tflite_work(subgraph: Subgraph) -> Work:
    macs, bits, uncounted = Counter[str](), Counter[int](), []
    computed = {*subgraph.inputs, *(t for one in subgraph.operators for t in one.outputs)}
    weights = {
        tensor
        for operator in subgraph.operators
        for tensor in operator.inputs
        if tensor not in computed and tensor.dtype in _TFLITE_BITS and _is_weight(tensor.shape)
    }
    for tensor in weights:
        bits[_TFLITE_BITS[tensor.dtype]] += tensor.size
    for operator in subgraph.operators:
        macs[operator.node] += operator.macs
        is_custom = not operator.code.isupper() and not weights.isdisjoint(operator.inputs)
        if is_custom or _UNCOUNTED_IN_TFLITE.search(operator.code):
            uncounted.append(operator.node)
    in_float = sum(operator.macs for operator in subgraph.float_operators)
    return Work(macs, macs.total() - in_float, uncounted, bits)


def _is_weight(shape: Shape) -> bool:
    return sum(size > 1 for size in shape) > 1 or prod(shape) >= _LONG_VECTOR


def weights_held(node: ir.Node) -> int:
    """Count the weights that the node reads or carries, with those of the nodes in its bodies."""
    count = sum(size for _, size in _attribute_weights(node))
    for value in node.inputs:
        source = [value, *(maker.inputs[0] for maker in _conversions(value))][-1]
        tensor = None if source is None else ir.convenience.get_const_tensor(source)
        count += tensor.size if tensor is not None and _holds_weights(tensor) else 0
    return count + sum(weights_held(inner) for body in _bodies(node) for inner in body)


def _is_product(call: Call) -> bool:
    is_namesake = call.node is not None and call.node.domain not in _ONNXRUNTIME_DOMAINS
    return call.op_type in PRODUCTS and not is_namesake


def _is_uncounted(node: ir.Node) -> bool:
    is_counted = node.domain in _ONNXRUNTIME_DOMAINS and node.op_type in PRODUCTS
    is_known = not node.domain or node.op_type in _WITHOUT_PRODUCTS.get(node.domain, ())
    return not (is_counted or is_known or node.op_type in _CONVERSIONS) and weights_held(node) > 0


def _bodies(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def _with_inner_nodes(node: ir.Node) -> list[ir.Node]:
    return [node, *(inner for body in _bodies(node) for inner in body.all_nodes())]


def _conversions(value: ir.Value | None) -> Iterator[ir.Node]:
    """Yield the nodes that only convert or rearrange the value, from the last to the first."""
    while value is not None and (maker := value.producer()) and maker.op_type in _CONVERSIONS:
        yield maker
        value = maker.inputs[0]


def _multiplies_integers(node: ir.Node) -> bool:
    return all(any(map(is_dequantizer, _conversions(value))) for value in node.inputs[:2])


def _holds_weights(tensor: ir.TensorProtocol) -> bool:
    """Wide integers are indices or biases."""
    kind = tensor.dtype
    is_number = kind.is_floating_point() or (kind.is_integer() and kind.bitwidth <= 16)
    return is_number and _is_weight(tensor.shape.numpy())


def _attribute_weights(node: ir.Node) -> Iterator[tuple[int, int]]:
    """Yield the bits and the number of the weights in each attribute, as scikit-learn's have."""
    for item in () if is_op(node, "Constant") else node.attributes.values():
        if item.type == ir.AttributeType.FLOATS and len(item.value) >= _LONG_ATTRIBUTE:
            yield 32, len(item.value)
        elif item.type == ir.AttributeType.TENSOR and item.value.size >= _LONG_ATTRIBUTE:
            yield item.value.dtype.bitwidth, item.value.size


def _weights_by_bits(model: ir.Model) -> Counter[int]:
    counts = Counter[int]()
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    for node in model.graph.all_nodes():
        values += node.outputs if is_op(node, "Constant") else ()
        for bits, count in _attribute_weights(node):
            counts[bits] += count
    for value in values:
        tensor = ir.convenience.get_const_tensor(value)
        if tensor is None or not _holds_weights(tensor) or _is_grid(value):
            continue
        # TensorRT and trained models keep a weight in float, and round it when they are loaded.
        is_rounded = all(use.node.op_type == "QuantizeLinear" for use in value.uses())
        counts[8 if is_rounded else tensor.dtype.bitwidth] += tensor.size
    return counts


def _is_grid(value: ir.Value) -> bool:
    """Tell whether it is only read as scales or zero points, of which blocks have a matrix."""
    return all(use.idx and use.node.op_type in _CONVERSIONS for use in value.uses())
