"""Spells composite operators out in the few that small runtimes have kernels for."""

from collections.abc import Callable, Collection
from functools import reduce

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantline.graph.editing import (
    Builder,
    attribute,
    constant,
    made_by,
    operand,
    take_over,
)
from quantline.graph.layers import as_layer
from quantline.graph.qdq import real_constant
from quantline.graph.standardize import infer_shapes, opset_of
from quantline.prepare.passes.formula import Formula
from quantline.prepare.passes.matching import scalar
from quantline.prepare.passes.products import with_matrix


def spell_out(model: ir.Model, keep: Collection[str] = ()) -> None:
    """Rewrite the model in place, apart from the operator types in `keep`.

    The last of the new nodes takes the old one's name.
    """
    builder, has_changed = Builder(model), False
    for node in list(model.graph):
        rule = _RULES.get(node.op_type) if node.domain == "" and node.op_type not in keep else None
        has_one_result = not any(v.uses() or v.is_graph_output() for v in node.outputs[1:])
        if not (rule and has_one_result and node.outputs[0].dtype in (ir.DataType.FLOAT, None)):
            continue
        formula = Formula(builder, node, opset_of(model))
        if result := rule(formula):
            formula.replace_node(result)
            has_changed = True
    if has_changed:
        model.graph.sort()
        passes.RemoveUnusedNodesPass()(model)
        infer_shapes(model)


def tables_as_operands(model: ir.Model) -> None:
    """Give each embedding table a third axis, so that it is quantized as any operand is.

    It then has one scale, and its rows are integers for the nodes that read them.
    """
    builder = Builder(model)
    for node in list(model.graph):
        if node.op_type == "Gather" and (layer := as_layer(node)):
            f = Formula(builder, node, opset_of(model))
            rows = f("Gather", layer.weight[:, None], layer.input)
            take_over(node.outputs[0], f("Squeeze", rows, f.ints([-2])))
            model.graph.remove(node, safe=True)
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    infer_shapes(model)


def _layer_norm(f: Formula) -> ir.Value | None:
    if (axis := attribute(f.node, "axis", -1)) >= 0 and f.shape is None:
        return None
    axes = range(axis, 0 if axis < 0 else len(f.shape or ()))
    scaled = f("Mul", f.standardized(f.x, axes), f.node.inputs[1])
    return f("Add", scaled, shift) if (shift := operand(f.node, 2)) else scaled


def _instance_norm(f: Formula) -> ir.Value | None:
    gamma, beta = map(real_constant, f.node.inputs[1:])
    if f.shape is None or gamma is None or beta is None:
        return None
    unit = f.standardized(f.x, range(2, len(f.shape)))
    return f("Add", f("Mul", unit, f.by_channel(gamma)), f.by_channel(beta))


def _batch_norm(f: Formula) -> ir.Value | None:
    arrays = [array for array in map(real_constant, f.node.inputs[1:]) if array is not None]
    if f.shape is None or len(arrays) < 4 or attribute(f.node, "training_mode"):
        return None
    gamma, beta, mean, variance = map(f.by_channel, arrays)
    factor = gamma / np.sqrt(variance + attribute(f.node, "epsilon", 1e-5))
    return f("Add", f("Mul", f.x, factor), beta - mean * factor)


def _unit_length(f: Formula) -> ir.Value | None:
    if attribute(f.node, "p", 2) != 2:
        return None
    squares = f("ReduceSum", f("Mul", f.x, f.x), f.ints([attribute(f.node, "axis", -1)]))
    return f("Mul", f.x, f("Pow", f("Add", squares, 1e-30), -0.5))


def _quotient(f: Formula) -> ir.Value | None:
    if (divisor := constant(f.node.inputs[1])) is not None:
        return f("Mul", f.x, 1 / divisor) if divisor.dtype == np.float32 and divisor.all() else None
    root = made_by(f.node.inputs[1], "Sqrt")
    return f("Mul", f.x, f("Pow", root.inputs[0], -0.5)) if root else None


def _power(f: Formula) -> ir.Value | None:
    exponent = scalar(f.node.inputs[1])
    if exponent not in (2, 3):
        return f("Sqrt", f.x) if exponent == 0.5 else None
    square = f("Mul", f.x, f.x)
    return square if exponent == 2 else f("Mul", square, f.x)


def _sum(f: Formula) -> ir.Value:
    total = reduce(lambda x, y: f("Add", x, y), f.node.inputs)
    is_plain = f.node.op_type == "Sum" and len(f.node.inputs) > 1
    return total if is_plain and total else f("Mul", total, 1 / len(f.node.inputs))


def _product(f: Formula) -> ir.Value | None:
    """Bring a MatMul's constant to the right, as a matrix."""
    left, right = map(constant, f.node.inputs)
    other = f.node.inputs[left is not None]
    rank = len(other.shape or ()) if other else 0
    if left is not None and left.ndim == 2 and right is None and rank > 1:
        swap = [*range(rank - 2), rank - 1, rank - 2]
        return f("Transpose", f("MatMul", f("Transpose", other, perm=swap), left.T), perm=swap)
    return with_matrix(f)


def _gemm(f: Formula) -> ir.Value | None:
    """Take transA, and a bias that is not one value for each channel, out of a Gemm."""
    layer, offset = as_layer(f.node), operand(f.node, 2)
    if layer is None or layer.regular:
        return None
    x = f("Transpose", f.x) if attribute(f.node, "transA") else f.x
    product = f("MatMul", x, layer.rows().T * np.float32(attribute(f.node, "alpha", 1)))
    if offset is None:
        return product
    beta, known = attribute(f.node, "beta", 1), constant(offset)
    return f("Add", product, f("Mul", offset, beta) if known is None else known * beta)


def _erf(f: Formula) -> ir.Value:
    """tanh(x · (2/√π + 0.10091 · x²)), GELU's usual approximation, is within 0.0004 of it."""
    return f("Tanh", f("Mul", f.x, f("Add", f("Mul", f("Mul", f.x, f.x), 0.10091), 1.128379)))


def _elu(f: Formula) -> ir.Value | None:
    alpha = attribute(f.node, "alpha", 1)
    return None if alpha == 1 else f.elu(alpha)


def _selu(f: Formula) -> ir.Value:
    alpha, gamma = attribute(f.node, "alpha", 1.6732632), attribute(f.node, "gamma", 1.050701)
    return f("Mul", f.elu(alpha), gamma)


_RULES: dict[str, Callable[[Formula], ir.Value | None]] = {
    "BatchNormalization": _batch_norm,
    "Div": _quotient,
    "Elu": _elu,
    "Erf": _erf,
    "Gemm": _gemm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LpNormalization": _unit_length,
    "MatMul": _product,
    "Mean": _sum,
    "Mish": lambda f: f("Mul", f.x, f("Tanh", f.softplus())),
    "Neg": lambda f: f("Mul", f.x, -1),
    "Pow": _power,
    "Reciprocal": lambda f: f("Div", 1, f.x),
    "ReduceL1": lambda f: f.total(f("Abs", f.x)),
    "ReduceL2": lambda f: f("Sqrt", f.total(f("Mul", f.x, f.x))),
    "ReduceSumSquare": lambda f: f.total(f("Mul", f.x, f.x)),
    "Selu": _selu,
    "Softplus": Formula.softplus,
    "Softsign": lambda f: f("Div", f.x, f("Add", f("Abs", f.x), 1)),
    "Sum": _sum,
}
