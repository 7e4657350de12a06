"""Elementwise operators as float32 expressions, in forms that vectorize and call no library."""

import math
import operator
from collections.abc import Callable, Sequence

from tvm import tirx

from quantline.runtime.compilers.tvm.tir import Expr, Function, reinterpret

# Each takes the function that is being written, the operands, and ONNX's attributes.
Formula = Callable[..., Expr]
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in a float's low bits
_ROUNDER_BITS = 0x4B400000
_LN2_HIGH = 0.693359375  # so few bits that its multiples are exact
# Abramowitz and Stegun 7.1.26, which is within 1.5e-7.
_ERF_SCALE = 0.3275911
_ERF_TERMS = (0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def real(value: float) -> Expr:
    return tirx.const(value, "float32")


def clamp(x: Expr, low: Expr, high: Expr) -> Expr:
    return tirx.min(tirx.max(x, low), high)


def nearest_integer(x: Expr) -> Expr:
    """Round to int32, for |x| < 2²². One addition does the work of rounding and of converting."""
    return reinterpret(x + real(_ROUNDER), "int32") - _ROUNDER_BITS


def _polynomial(x: Expr, terms: Sequence[float]) -> Expr:
    """The terms start with the constant one."""
    total = real(terms[-1])
    for term in terms[-2::-1]:
        total = total * x + real(term)
    return total


def exp(f: Function, x: Expr) -> Expr:
    """eˣ = 2ⁿ·eʳ, with |r| ≤ ln 2 / 2. It is 0 below −87.7, and infinite above 88.4."""
    x = f.bind(clamp(x, real(-88), real(89)))
    n = f.bind(tirx.nearbyint(x * real(1 / math.log(2))))
    r = f.bind(x + n * real(-_LN2_HIGH) + n * real(_LN2_HIGH - math.log(2)))
    exponent = reinterpret(n + real(_ROUNDER + 127), "int32") << 23
    series = _polynomial(r, [1 / math.factorial(power) for power in range(7)])
    return series * reinterpret(exponent, "float32")


def _sigmoid(f: Function, x: Expr) -> Expr:
    return real(1) / (real(1) + exp(f, -x))


def _tanh(f: Function, x: Expr) -> Expr:
    """Near 0 the quotient cancels, so the series takes over."""
    series = x * _polynomial(f.bind(x * x), [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    quotient = real(1) - real(2) / (real(1) + exp(f, x + x))
    return tirx.Select(tirx.abs(x) < real(0.25), series, quotient)


def _erf(f: Function, x: Expr) -> Expr:
    t = f.bind(real(1) / (real(1) + real(_ERF_SCALE) * tirx.abs(x)))
    size = f.bind(real(1) - _polynomial(t, _ERF_TERMS) * exp(f, -x * x))
    return tirx.Select(x < real(0), -size, size)


def _gelu(f: Function, x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return x * _sigmoid(f, (x + real(0.044715) * x * x * x) * real(math.sqrt(8 / math.pi)))
    return real(0.5) * x * (real(1) + _erf(f, f.bind(x * real(math.sqrt(0.5)))))


def _hard_sigmoid(f: Function, x: Expr, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return clamp(x * real(alpha) + real(beta), real(0), real(1))


def _prelu(f: Function, x: Expr, slope: Expr) -> Expr:
    return tirx.max(x, real(0)) + tirx.min(x, real(0)) * slope


FORMULAS: dict[str, Formula] = {
    "Abs": lambda f, x: tirx.abs(x),
    "Add": lambda f, a, b: a + b,
    "Div": lambda f, a, b: a / b,
    "Erf": _erf,
    "Exp": exp,
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda f, x: x * _hard_sigmoid(f, x, 1 / 6),
    "LeakyRelu": lambda f, x, alpha=0.01: _prelu(f, x, real(alpha)),
    "Max": lambda f, a, b: tirx.max(a, b),
    "Min": lambda f, a, b: tirx.min(a, b),
    "Mul": lambda f, a, b: a * b,
    "Neg": lambda f, x: -x,
    "PRelu": _prelu,
    "Reciprocal": lambda f, x: real(1) / x,
    "Relu": lambda f, x: tirx.max(x, real(0)),
    "Sigmoid": _sigmoid,
    "Sqrt": lambda f, x: tirx.sqrt(x),
    "Sub": lambda f, a, b: a - b,
    "Tanh": _tanh,
}
# Each with the value that changes nothing.
REDUCTIONS: dict[str, tuple[Callable[[Expr, Expr], Expr], float]] = {
    "sum": (operator.add, 0.0),
    "max": (tirx.max, -math.inf),
    "min": (tirx.min, math.inf),
}
