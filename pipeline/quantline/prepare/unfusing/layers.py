"""Convolutions and matrix products with an activation, a factor or a transpose fused in."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from quantline.prepare.lowering.formulas import gelu
from quantline.prepare.unfusing.parts import NoStandardForm, Parts, Results

# Each with the attributes that the fused node's parameters stand for.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "HardSwish": (),
    "Selu": ("alpha", "gamma"),
}


def conv(f: Parts) -> Results:
    f.main = f("Conv", *f.node.inputs[:3], **_own_attributes(f))
    return [_activated(f, f.plus(f.main, f.input(3)), f.setting("activation_params", ()))]


def gemm(f: Parts) -> Results:
    f.main = f("Gemm", *f.node.inputs, **_own_attributes(f))
    names = _ACTIVATIONS.get(f.setting("activation"), ())
    return [_activated(f, f.main, [f.setting(f"activation_{name}") for name in names])]


def _own_attributes(f: Parts) -> dict[str, Any]:
    return {name: f.setting(name) for name in f.node.attributes if "activation" not in name}


def _activated(f: Parts, x: ir.Value | None, parameters: Sequence[float | None]) -> ir.Value | None:
    if not (kind := f.setting("activation")):
        return x
    if kind not in _ACTIVATIONS or len(parameters) != len(_ACTIVATIONS[kind]):
        raise NoStandardForm(f"its activation {kind} has no standard form")
    if kind == "HardSwish":
        return f("Mul", x, f("HardSigmoid", x, alpha=1 / 6, beta=0.5))
    if kind == "Clip" and f.opset >= 11:
        return f("Clip", x, *parameters)
    return f(kind, x, **dict(zip(_ACTIVATIONS[kind], parameters, strict=True)))


def matmul(f: Parts) -> Results:
    f.main = f("MatMul", _transposed(f, 0, "A"), _transposed(f, 1, "B"))
    alpha = f.setting("alpha", 1)
    return [f.main if alpha == 1 else f("Mul", f.main, alpha)]


def _transposed(f: Parts, position: int, letter: str) -> ir.Value | None:
    x = f.input(position)
    swaps, rolls = f.setting(f"trans{letter}"), f.setting(f"transBatch{letter}")
    if not (swaps or rolls) or (rank := len(f.shape_of(x))) < 2:
        return x
    order = [*range(1, rank - 1), 0, rank - 1] if rolls else list(range(rank))
    if swaps:
        order[-2:] = order[-1], order[-2]
    return f("Transpose", x, perm=order)


def exact_gelu(f: Parts) -> Results:
    return [gelu(f, f.plus(f.x, f.input(1)), is_exact=True)]


def fast_gelu(f: Parts) -> Results:
    return [gelu(f, f.plus(f.x, f.input(1)), is_exact=False)]


def quick_gelu(f: Parts) -> Results:
    alpha = f.setting("alpha", 1.702)
    return [f("Mul", f.x, f("Sigmoid", f.x if alpha == 1 else f("Mul", f.x, alpha)))]
