"""Rounds the tensors of a float32 graph to bfloat16 or to block floating point, in float32."""

from collections.abc import Callable, Collection, Iterator
from typing import Literal

import numpy as np
import onnx_ir as ir

from quantline.export import float_functions as functions
from quantline.graph import editing
from quantline.graph.editing import Builder, attribute, constant, is_op, name_of, sole_consumer
from quantline.graph.operands import FLOAT, is_setting, size_arithmetic, subgraphs_of
from quantline.graph.retype import narrowed
from quantline.graph.standardize import infer_shapes, opset_of
from quantline.quantize.fp16_overflow import masked_nodes

BFLOAT16 = ir.DataType.BFLOAT16
# `stored` is `with_cast` with the weights kept in bfloat16, which halves the file.
Form = Literal["with_cast", "vitisqdq", "customqdq", "simulate_bf16", "stored"]
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool")
_CHANNELS_FIRST = ("Conv", "ConvTranspose", "Shape", *_POOLS)
_ACTIVATIONS = ("Relu", "Clip", "LeakyRelu", "PRelu")
# Data movement is left out: a Concat would put unlike ranges into one block.
_BLOCK_OPERATORS = (
    *(*_LAYERS, *_POOLS, *_ACTIVATIONS),
    *("Add", "Sub", "Mul", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Gelu", "Softmax"),
)
_Round = Callable[[ir.Value, int, Builder], ir.Value]  # of a value, along an axis


def round_to_bfloat16(
    model: ir.Model, form: Form, keep: Collection[ir.Node] = ()
) -> tuple[list[ir.Node], int]:
    """Round in place. Return the nodes whose operands are rounded, and the number of tensors."""
    infer_shapes(model)
    exact = {*keep, *size_arithmetic(model)}
    nodes = [n for n in model.graph.all_nodes() if n not in exact and not subgraphs_of(n)]
    domain = {"vitisqdq": functions.VITIS, "customqdq": functions.QUARK}.get(form)
    if domain:
        functions.add_pair_functions(model, domain)
        one = Builder(model).float32("bfloat16_scale", 1)
        zero = Builder(model).constant("bfloat16_zero_point", np.array(0, BFLOAT16.numpy()))

    def rounded(value: ir.Value, _: int, builder: Builder) -> ir.Value:
        name, array = name_of(value), constant(value)
        if array is not None and form == "simulate_bf16":
            return builder.float32(f"{name}_bf16", narrowed(array, BFLOAT16))
        if form == "simulate_bf16" and value not in model.graph.inputs:
            return value
        if array is not None and form == "stored":
            stored = builder.constant(f"{name}_bf16", narrowed(array, BFLOAT16))
            return builder.op("Cast", [stored], f"{name}_rounded", to=FLOAT)
        if array is not None and _would_overflow(array):
            value = builder.float32(f"{name}_finite", narrowed(array, BFLOAT16))
        if domain is None:
            narrow = builder.op("Cast", [value], f"{name}_bf16", to=BFLOAT16)
            return builder.op("Cast", [narrow], f"{name}_rounded", to=FLOAT)
        for op_type, suffix in zip(functions.PAIR_NAMES[domain], ("bf16", "rounded"), strict=True):
            value = _custom(builder.node(op_type, [value, one, zero], f"{name}_{suffix}"), domain)
        return value

    return _round_operands(model, nodes, rounded, lambda node, position: 0)


def round_to_blocks(model: ir.Model, keep: Collection[ir.Node] = ()) -> tuple[list[ir.Node], int]:
    """Round in place to BFP16. A mask stays exact, as it would wipe out its block."""
    infer_shapes(model)
    exact = {*keep, *size_arithmetic(model), *masked_nodes(model)}
    nodes = [n for n in model.graph.all_nodes() if is_op(n, *_BLOCK_OPERATORS) and n not in exact]
    functions.add_bfp_function(model)

    def rounded(value: ir.Value, axis: int, builder: Builder) -> ir.Value:
        if (array := constant(value)) is not None and array.size == 1:
            return value
        settings = {"axis": axis, **functions.BFP_ATTRIBUTES}
        name = f"{value.name}_bfp"
        return _custom(builder.node(functions.BFP_NAME, [value], name, **settings), functions.VITIS)

    # Behind a MatMul the channels come last. Along axis 1, one token's outliers would wipe out
    # its neighbours.
    channels_last: set[ir.Node | None] = set()
    for node in model.graph.all_nodes():
        follows = any(v is not None and v.producer() in channels_last for v in node.inputs)
        looks_up = is_op(node, "Gather") and constant(node.inputs[0]) is not None
        if is_op(node, "MatMul") or looks_up or (follows and not is_op(node, *_CHANNELS_FIRST)):
            channels_last.add(node)

    def axis_of(node: ir.Node, position: int) -> int:
        return _block_axis(node, position, -1 if node in channels_last else 1)

    return _round_operands(model, nodes, rounded, axis_of)


def _block_axis(node: ir.Node, position: int, otherwise: int) -> int:
    """Return the axis that the node sums over, where it has one. Position −1 is its result."""
    if is_op(node, "MatMul"):
        return -2 if position == 1 else -1
    if is_op(node, "Gemm") and position in (0, 1):
        is_transposed = bool(attribute(node, ("transA", "transB")[position], 0))
        return int(is_transposed == (position == 1))
    if is_op(node, "ConvTranspose") and position == 1:
        return 0
    return int(attribute(node, "axis", -1)) if is_op(node, "Softmax") else otherwise


def _round_operands(
    model: ir.Model, nodes: list[ir.Node], rounded: _Round, axis_of: Callable[[ir.Node, int], int]
) -> tuple[list[ir.Node], int]:
    builder, touched = Builder(model), set[ir.Node]()
    made: dict[tuple[ir.Value, int], ir.Value] = {}

    def once(value: ir.Value, axis: int) -> ir.Value:
        assert value.graph is not None
        if (value, axis) not in made:
            result = made[value, axis] = rounded(value, axis, builder.within(value.graph))
            result.type, result.shape = value.type, value.shape
        return made[value, axis]

    for node, position, value in list(_operands(nodes, opset_of(model))):
        node.replace_input_with(position, once(value, axis_of(node, position)))
        touched.add(node)
    # A fused activation reads no rounded operand, but its result is rounded like any other.
    touched.update(n for n in nodes if is_op(n, *_ACTIVATIONS))
    for graph in model.graphs():
        for position, value in enumerate(graph.outputs):
            maker = value.producer()
            if maker in touched and maker and value.dtype == FLOAT:
                result = graph.outputs[position] = once(value, axis_of(maker, -1))
                value.name, result.name = result.name, value.name
    model.graph.sort()
    for value in editing.all_initializers(model):
        editing.remove_if_unused(value)
    count = sum(value is not result for (value, _), result in made.items())
    return [node for node in nodes if node in touched], count


def _operands(nodes: list[ir.Node], opset: int) -> Iterator[tuple[ir.Node, int, ir.Value]]:
    for node in nodes:
        for position, value in enumerate(node.inputs):
            if value is None or value.dtype != FLOAT or not isinstance(value.type, ir.TensorType):
                continue
            is_fused = (
                is_op(node, *_ACTIVATIONS)
                and is_op(value.producer(), *_LAYERS, *_POOLS, "Add")
                and sole_consumer(value) is node
            )
            if not (is_fused or is_setting(node, position, opset) or is_op(node, "Shape", "Size")):
                yield node, position, value


def _would_overflow(array: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return bool((np.isfinite(array) & ~np.isfinite(array.astype(BFLOAT16.numpy()))).any())


def _custom(node: ir.Node, domain: str) -> ir.Value:
    """Move the node into a vendor's domain, and return its result."""
    node.domain = domain
    return node.outputs[0]
