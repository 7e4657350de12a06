"""The operators that an older opset lacks, in those that it has.

Each is spelled as exporters spell it, which is the form that runtimes recognize and fuse again.
"""

import math
from collections.abc import Callable

import onnx_ir as ir

from quantline.graph.editing import attribute, operand
from quantline.prepare.passes.formula import Formula


def gelu(f: Formula, x: ir.Value | None, is_exact: bool) -> ir.Value:
    if is_exact:
        gate = f("Add", f("Erf", f("Div", x, math.sqrt(2))), 1)
        return f("Mul", f("Mul", x, gate), 0.5)
    cubic = f("Add", x, f("Mul", f("Pow", x, 3), 0.044715))
    gate = f("Add", f("Tanh", f("Mul", cubic, math.sqrt(2 / math.pi))), 1)
    return f("Mul", f("Mul", x, 0.5), gate)


def _normalized_axes(f: Formula) -> list[int] | None:
    axis = attribute(f.node, "axis", -1)
    if axis >= 0 and f.shape is None:
        return None
    return list(range(axis if axis < 0 else axis - len(f.shape or ()), 0))


def _over_root_mean_square(f: Formula, x: ir.Value | None, axes: list[int]) -> ir.Value:
    safe = f("Add", f.mean(f("Pow", x, 2), axes), attribute(f.node, "epsilon", 1e-5))
    return f("Mul", f("Div", x, f("Sqrt", safe)), f.node.inputs[1])


def _layer_norm(f: Formula) -> ir.Value | None:
    if (axes := _normalized_axes(f)) is None:
        return None
    scaled = _over_root_mean_square(f, f("Sub", f.x, f.mean(f.x, axes)), axes)
    return f("Add", scaled, shift) if (shift := operand(f.node, 2)) else scaled


def _rms_norm(f: Formula) -> ir.Value | None:
    axes = _normalized_axes(f)
    return _over_root_mean_square(f, f.x, axes) if axes else None


def _group_norm(f: Formula) -> ir.Value | None:
    """Normalize each group as an instance. Before opset 21, γ and β are given by group."""
    groups, (gamma, beta) = attribute(f.node, "num_groups"), f.node.inputs[1:]
    by_group = gamma is not None and gamma.shape is not None and gamma.shape[0] == groups
    if f.shape is None:
        return None
    factors = (gamma, beta) if by_group else ([1.0] * groups, [0.0] * groups)
    grouped = f("Reshape", f.x, f.ints([0, groups, -1]))
    epsilon = attribute(f.node, "epsilon", 1e-5)
    unit = f("InstanceNormalization", grouped, *factors, epsilon=epsilon)
    result = f("Reshape", unit, f("Shape", f.x))
    if by_group:
        return result
    column = f.ints([-1, *[1] * (len(f.shape) - 2)])
    return f("Add", f("Mul", result, f("Reshape", gamma, column)), f("Reshape", beta, column))


def _celu(f: Formula) -> ir.Value:
    alpha = attribute(f.node, "alpha", 1)
    return f("Mul", f("Elu", f("Div", f.x, alpha)), alpha)


def _swish(f: Formula) -> ir.Value:
    alpha = attribute(f.node, "alpha", 1)
    return f("Mul", f.x, f("Sigmoid", f.x if alpha == 1 else f("Mul", f.x, alpha)))


def _cast_like(f: Formula) -> ir.Value | None:
    like = f.node.inputs[1]
    return f("Cast", f.x, to=like.dtype) if like and like.dtype else None


def _or_equal(op_type: str) -> Callable[[Formula], ir.Value]:
    return lambda f: f("Or", f(op_type, *f.node.inputs), f("Equal", *f.node.inputs))


# These compute in float32. The others keep their operands' types.
ARITHMETIC: dict[str, Callable[[Formula], ir.Value | None]] = {
    "Celu": _celu,
    "Gelu": lambda f: gelu(f, f.x, attribute(f.node, "approximate", "none") == "none"),
    "GroupNormalization": _group_norm,
    "HardSwish": lambda f: f("Mul", f.x, f("HardSigmoid", f.x, alpha=1 / 6, beta=0.5)),
    "LayerNormalization": _layer_norm,
    "Mish": lambda f: f("Mul", f.x, f("Tanh", f("Softplus", f.x))),
    "RMSNormalization": _rms_norm,
    "Swish": _swish,
}
FORMULAS = ARITHMETIC | {
    "CastLike": _cast_like,
    "GreaterOrEqual": _or_equal("Greater"),
    "LessOrEqual": _or_equal("Less"),
}
