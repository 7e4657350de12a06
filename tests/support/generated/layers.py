"""Steps with weights."""

from math import prod
from typing import Any

from generated.draft import Draft, Tensor, require


def channels_of(x: Tensor) -> int:
    require(3 <= x.rank <= 5 and 1 not in x.dynamic)
    return x.shape[1]


def _groups(d: Draft, channels: int) -> tuple[int, int]:
    """The number of groups, and of output channels."""
    group = d.pick(1, 1, 1, channels, *(n for n in (2, 3) if channels % n == 0))
    return group, group * (d.pick(1, 1, 2) if group == channels > 1 else d.pick(1, 3, 4, 8, 16))


def _bias(d: Draft, size: int) -> list[str]:
    return d.pick([], [""]) if d.chance(0.3) else [d.weight(size, scale=d.pick(0.1, 0.3, 1.0))]


def conv(d: Draft, x: Tensor) -> str:
    channels, axes = channels_of(x), range(x.rank - 2)
    group, outputs = _groups(d, channels)
    kernel = [d.pick(1, 2, 3) for _ in axes] if d.chance(0.3) else [d.pick(1, 3)] * len(axes)
    attributes: dict[str, Any] = d.pick(
        {},
        {"pads": [k // 2 for k in kernel] * 2},
        {"pads": [k // 2 for k in kernel] * 2, "kernel_shape": kernel},
        {"pads": [d.between(0, 2) for _ in kernel * 2], "dilations": [d.pick(1, 2) for _ in axes]},
        {"auto_pad": d.pick("SAME_UPPER", "SAME_LOWER", "VALID", "NOTSET")},
    )
    if d.chance(0.25):
        attributes["strides"] = [d.pick(1, 2) for _ in axes]
    scale = (channels // group * prod(kernel)) ** -0.5 / x.rms
    weight = d.weight(outputs, channels // group, *kernel, scale=scale)
    return d.op("Conv", x.name, weight, *_bias(d, outputs), group=group, **attributes)


def conv_transpose(d: Draft, x: Tensor) -> str:
    channels, spatial = channels_of(x), x.rank - 2
    group, outputs = _groups(d, channels)
    kernel = [d.pick(1, 2, 3)] * spatial
    attributes: dict[str, Any] = d.pick(
        {},
        {"strides": [2] * spatial},
        {"strides": [2] * spatial, "output_padding": [1] * spatial, "pads": [1] * 2 * spatial},
    )
    scale = (channels // group * prod(kernel)) ** -0.5 / x.rms
    weight = d.weight(channels, outputs // group, *kernel, scale=scale)
    return d.op("ConvTranspose", x.name, weight, *_bias(d, outputs), group=group, **attributes)


def gemm(d: Draft, x: Tensor) -> str:
    if x.rank != 2:
        require(x.rank > 2 and x.dynamic <= {0} and prod(x.shape[1:]) <= 1024)
    name = x.name if x.rank == 2 else d.op("Flatten", x.name)
    require(1 not in x.dynamic)
    depth, width = prod(x.shape[1:]), d.pick(1, 5, 16, 32)
    flip_a, flip_b = d.chance(0.2), d.chance(0.5)
    name = d.op("Transpose", name) if flip_a else name
    weight = d.weight(*((width, depth) if flip_b else (depth, width)), scale=depth**-0.5 / x.rms)
    rows = 1 if 0 in x.dynamic else x.shape[0]
    shape = d.pick((width,), (width,), (width,), (1, width), (1,), (), (rows, width), (rows, 1))
    bias = [] if d.opset >= 11 and d.chance(0.25) else [d.weight(*shape, scale=0.3)]
    factors = {"alpha": d.pick(0.5, -2.0), "beta": d.pick(0.0, 1.0, 2.0)} if d.chance(0.25) else {}
    return d.op("Gemm", name, weight, *bias, transA=int(flip_a), transB=int(flip_b), **factors)


def matmul(d: Draft, x: Tensor) -> str:
    require(x.rank - 1 not in x.dynamic)
    depth = x.shape[-1]
    width = d.pick(1, 7, 16, 32, depth, depth)
    shapes: list[tuple[int, ...]] = [(depth, width)] * 8 + [(depth,), (1, depth, width)]
    if x.rank > 2 and x.rank - 3 not in x.dynamic:
        shapes.append((x.shape[-3], depth, width))
    shape = d.pick(*shapes)
    scale = depth**-0.5 / x.rms
    if len(shape) == 2 and d.chance(0.15):
        weight = d.op("Transpose", d.weight(width, depth, scale=scale))
    else:
        weight = d.weight(*shape, scale=scale)
    product = d.op("MatMul", x.name, weight)
    if len(shape) == 1 or d.chance(0.4):
        return product
    return d.op("Add", *d.random.permutation([product, d.weight(width, scale=0.3)]))


def matmul_from_the_left(d: Draft, x: Tensor) -> str:
    require(x.rank > 1 and x.rank - 2 not in x.dynamic)
    depth = x.shape[-2]
    return d.op("MatMul", d.weight(d.pick(4, depth), depth, scale=depth**-0.5 / x.rms), x.name)


def attention(d: Draft, x: Tensor) -> str:
    require(x.rank in (3, 4) and x.rank - 1 not in x.dynamic)
    depth = x.shape[-1]
    query, key, value = (
        d.op("MatMul", x.name, d.weight(depth, 16, scale=depth**-0.5 / x.rms)) for _ in range(3)
    )
    turned = d.op("Transpose", key, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    scores = d.op("Div", d.op("MatMul", query, turned), d.constant(4))
    if x.rank - 2 not in x.dynamic and d.chance(0.5):
        hidden = d.pick(-1e4, -1e9, -3.4e38, -float("inf"))
        steps = range(x.shape[-2])
        scores = d.op(
            "Add", scores, d.constant([[hidden if j > i else 0 for j in steps] for i in steps])
        )
    return d.op("MatMul", d.op("Softmax", scores, axis=x.rank - 1), value)


def squeeze_and_excite(d: Draft, x: Tensor) -> str:
    channels, ones = channels_of(x), [1] * (x.rank - 2)
    pooled = d.op("GlobalAveragePool", x.name)
    scale = channels**-0.5 / x.rms
    narrow = d.op("Relu", d.op("Conv", pooled, d.weight(4, channels, *ones, scale=scale)))
    wide = d.op("Conv", narrow, d.weight(channels, 4, *ones, scale=0.5), *_bias(d, channels))
    return d.op("Mul", x.name, d.op(d.pick("Sigmoid", "HardSigmoid"), wide))


LAYERS = (
    *[conv] * 5,
    *[matmul, gemm] * 2,
    conv_transpose,
    matmul_from_the_left,
    attention,
    squeeze_and_excite,
)
