"""Steps that compute without a layer: activations, gates, norms, pools and joins."""

from typing import Any

import numpy as np

from generated.draft import Draft, Tensor, require
from generated.layers import channels_of


def _clip(d: Draft, x: str, low: float | None, high: float | None) -> str:
    if d.opset >= 11:
        return d.op("Clip", x, *("" if v is None else d.constant(v) for v in (low, high)))
    return d.op("Clip", x, min=low, max=high)


def relu(d: Draft, x: Tensor) -> str:
    return d.op("Relu", x.name)


def clip(d: Draft, x: Tensor) -> str:
    bounds = d.pick((0.0, 6.0), (-1.0, 1.0), (0.0, None), (None, 0.5), (0.25, 2.0), (-2.0, -0.1))
    return _clip(d, x.name, *bounds)


def activation(d: Draft, x: Tensor) -> str:
    plain = ("Sigmoid", "Tanh", "LeakyRelu", "Elu", "Selu", "Softplus", "HardSigmoid", "Abs", "Neg")
    since = {"Erf": 9, "HardSwish": 14, "Mish": 18, "Gelu": 20}
    newer = (name for name, opset in since.items() if d.opset >= opset)
    return d.op(d.pick(*plain, "Identity", "Dropout", *newer), x.name)


def prelu(d: Draft, x: Tensor) -> str:
    shape = d.pick((1,), (channels_of(x), *[1] * (x.rank - 2)))
    return d.op("PRelu", x.name, d.constant(d.normal(*shape, scale=0.3)))


def gate(d: Draft, x: Tensor) -> str:
    kind = d.pick("silu", "hard-swish", "gelu" if d.opset >= 9 else "silu", "square")
    if kind == "silu":
        return d.op("Mul", x.name, d.op("Sigmoid", x.name))
    if kind == "square":
        return d.op("Mul", x.name, x.name)
    if kind == "gelu":
        error = d.op("Erf", d.op("Div", x.name, d.constant(2**0.5)))
        return d.op("Mul", d.op("Mul", x.name, d.op("Add", error, d.constant(1))), d.constant(0.5))
    ramp = _clip(d, d.op("Add", x.name, d.constant(3)), 0.0, 6.0)
    return d.op("Div", d.op("Mul", x.name, ramp), d.constant(6))


def softmax(d: Draft, x: Tensor) -> str:
    require(x.rms < 3)
    axis = d.signed(d.between(min(1, x.rank - 1), x.rank - 1), x.rank)
    return d.op(d.pick("Softmax", "Softmax", "LogSoftmax"), x.name, axis=axis)


def by_constant(d: Draft, x: Tensor) -> str:
    axis = d.between(0, x.rank - 1)
    along = (1 if axis in x.dynamic else x.shape[axis], *[1] * (x.rank - 1 - axis))
    shape = d.pick((), (1,), along, along, (1,) * (x.rank - len(along)) + along)
    op_type = d.pick("Add", "Sub", "Mul", "Div")
    values = np.exp(d.normal(*shape, scale=0.5)) * np.sign(d.normal(*shape) + 1)
    operands = [x.name, d.constant(values * (x.rms if op_type in ("Add", "Sub") else 1))]
    return d.op(op_type, *(operands[::-1] if op_type != "Div" and d.chance(0.4) else operands))


def join(d: Draft, x: Tensor) -> str:
    alike = [t for t in d.tensors if (t.shape, t.dynamic) == (x.shape, x.dynamic) and t != x]
    require(alike)
    other = d.pick(*alike).name
    op_type = d.pick("Add", "Add", "Add", "Sub", "Mul", "Sum", "Max", "Min", "Mean")
    third = [d.pick(x, *alike).name] if op_type in ("Sum", "Mean") else []
    return d.op(op_type, x.name, other, *third)


def batch_norm(d: Draft, x: Tensor) -> str:
    require(x.rank > 1 and 1 not in x.dynamic)
    size = x.shape[1]
    gamma, beta = 1 + d.normal(size, scale=0.5), d.normal(size, scale=0.3)
    mean, variance = d.normal(size, scale=0.3 * x.rms), (0.5 + d.normal(size) ** 2) * x.rms**2
    return d.op("BatchNormalization", x.name, *map(d.constant, (gamma, beta, mean, variance)))


def instance_norm(d: Draft, x: Tensor) -> str:
    size = channels_of(x)
    require(np.prod(x.shape[2:]) > 3)
    gamma, beta = 1 + d.normal(size, scale=0.2), d.normal(size, scale=0.2)
    return d.op("InstanceNormalization", x.name, d.constant(gamma), d.constant(beta))


def layer_norm(d: Draft, x: Tensor) -> str:
    size = x.shape[-1]
    require(x.rank - 1 not in x.dynamic and size > 3)
    gamma, beta = d.constant(1 + d.normal(size, scale=0.2)), d.constant(d.normal(size, scale=0.2))
    if d.opset >= 17 and d.chance(0.6):
        return d.op("LayerNormalization", x.name, gamma, *[beta] * d.between(0, 1))
    axes = [d.signed(x.rank - 1, x.rank)]
    centred = d.op("Sub", x.name, d.with_axes("ReduceMean", x.name, axes, 18))
    variance = d.with_axes("ReduceMean", d.op("Pow", centred, d.constant(2)), axes, 18)
    unit = d.op("Div", centred, d.op("Sqrt", d.op("Add", variance, d.constant(1e-5))))
    return d.op("Add", d.op("Mul", unit, gamma), beta)


def pool(d: Draft, x: Tensor) -> str:
    require(3 <= x.rank <= 5)
    if d.chance(0.25):
        return d.op(d.pick("GlobalAveragePool", "GlobalMaxPool"), x.name)
    spatial, op_type = x.rank - 2, d.pick("MaxPool", "AveragePool")
    attributes: dict[str, Any] = d.pick(
        {}, {"pads": [1] * 2 * spatial}, {"auto_pad": d.pick("SAME_UPPER", "SAME_LOWER")}
    )
    attributes |= {"kernel_shape": [d.pick(2, 3)] * spatial, "strides": [d.pick(1, 2)] * spatial}
    if d.opset >= 10 and "auto_pad" not in attributes and d.chance(0.3):
        attributes["ceil_mode"] = 1
    if op_type == "AveragePool":
        attributes["count_include_pad"] = d.between(0, 1)
    has_indices = op_type == "MaxPool" and d.opset >= 8 and d.chance(0.15)
    return d.node(op_type, [x.name], 1 + has_indices, **attributes)[0]


def reduce(d: Draft, x: Tensor) -> str:
    require(x.rank > 1)
    op_type = d.pick("ReduceMean", "ReduceMean", "ReduceMax", "ReduceSum", "ReduceL2")
    axes = [d.signed(d.between(1, x.rank - 1), x.rank)]
    since = 13 if op_type == "ReduceSum" else 18
    return d.with_axes(op_type, x.name, axes, since, keepdims=d.between(0, 1))


def where(d: Draft, x: Tensor) -> str:
    require(d.opset >= 9)
    return d.op("Where", d.op("Greater", x.name, d.constant(0)), x.name, d.constant(0))


ARITHMETIC = (
    *[relu, join] * 3,
    *[activation, by_constant, batch_norm, pool, gate] * 2,
    *(clip, prelu, softmax, instance_norm, layer_norm, reduce, where),
)
