"""Steps that move values about, and arithmetic on shapes."""

import numpy as np
import onnx

from generated.draft import Draft, Tensor, require


def _long_axis(d: Draft, x: Tensor) -> int:
    axes = [axis for axis in x.fixed_axes if x.shape[axis] > 1]
    require(axes)
    return d.pick(*axes)


def concat(d: Draft, x: Tensor) -> str:
    axis = d.between(min(1, x.rank - 1), x.rank - 1)

    def others(t: Tensor) -> object:
        return t.rank, t.shape[:axis], t.shape[axis + 1 :], t.dynamic

    alike = [t.name for t in d.tensors if others(t) == others(x)]
    parts = [x.name, *(d.pick(*alike) for _ in range(d.pick(0, 1, 1, 1, 2)))]
    if not x.dynamic and d.chance(0.2):
        shape = (*x.shape[:axis], d.pick(0, 1, 2), *x.shape[axis + 1 :])
        parts.append(d.constant(d.normal(*shape, scale=x.rms)))
    return d.op("Concat", *d.random.permutation(parts), axis=d.signed(axis, x.rank))


def split(d: Draft, x: Tensor) -> str:
    axis = _long_axis(d, x)
    sizes = [x.shape[axis] // 2, x.shape[axis] - x.shape[axis] // 2]
    if d.opset >= 13:
        parts = d.node("Split", [x.name, d.integers(*sizes)], 2, axis=d.signed(axis, x.rank))
    else:
        parts = d.node("Split", [x.name], 2, axis=axis, split=sizes)
    if sizes[0] == sizes[1] and d.chance(0.5):
        return d.op("Mul", parts[0], d.op("Sigmoid", parts[1]))
    if d.chance(0.5):
        return d.op("Concat", d.op("Relu", parts[1]), parts[0], axis=axis)
    return d.pick(*parts)


def slice_(d: Draft, x: Tensor) -> str:
    axis = _long_axis(d, x)
    if d.opset < 10:
        return d.op("Slice", x.name, starts=[1], ends=[2**31], axes=[axis])
    start, end, step = d.pick((1, 2**62, 1), (0, -1, 1), (0, 2**31, 2), (-1, -(2**62), -1))
    return d.op("Slice", x.name, *map(d.integers, (start, end, d.signed(axis, x.rank), step)))


def gather(d: Draft, x: Tensor) -> str:
    axis = _long_axis(d, x)
    indices = d.random.integers(x.shape[axis], size=d.pick((), (3,), (x.shape[axis],)))
    return d.op("Gather", x.name, d.constant(indices, np.int64), axis=axis)


def pad(d: Draft, x: Tensor) -> str:
    first = d.pick(2, 2, 2, 1) if x.rank > 2 else x.rank - 1
    pads = [d.pick(0, 1, 1) * (axis >= first) for _ in range(2) for axis in range(x.rank)]
    mode, value = d.pick("constant", "constant", "reflect", "edge"), d.pick(0.0, 0.0, 1.5, -8.0)
    if d.opset < 11:
        return d.op("Pad", x.name, pads=pads, mode=mode, value=value)
    fill = [d.constant(value)] if value else d.pick([], [""], [d.constant(0)])
    return d.op("Pad", x.name, d.integers(*pads), *fill, mode=mode)


def resize(d: Draft, x: Tensor) -> str:
    require(3 <= x.rank <= 5)
    factor = d.pick(2, 2, 1.5, 0.5) if d.opset >= 10 else 2
    scales, mode = [1.0, 1.0, *[float(factor)] * (x.rank - 2)], d.pick("nearest", "linear")
    if d.opset < 9:
        return d.op("Upsample", x.name, scales=scales, mode=mode)
    if d.opset < 11:
        return d.op("Upsample" if d.opset == 9 else "Resize", x.name, d.constant(scales), mode=mode)
    absent = "" if d.opset >= 13 else d.constant([])
    attributes = {
        "mode": d.pick(mode, mode, "cubic") if x.rank == 4 else mode,
        "coordinate_transformation_mode": d.pick("half_pixel", "align_corners", "asymmetric"),
    }
    if d.chance(0.6):
        return d.op("Resize", x.name, absent, d.constant(scales), **attributes)
    sizes = d.op("Mul", d.op("Shape", x.name), d.integers(1, 1, *[2] * (x.rank - 2)))
    return d.op("Resize", x.name, absent, absent, sizes, **attributes)


def transpose(d: Draft, x: Tensor) -> str:
    require(x.rank > 2)
    return d.op("Transpose", x.name, perm=[0, *map(int, 1 + d.random.permutation(x.rank - 1))])


def reshape(d: Draft, x: Tensor) -> str:
    require(x.rank > 1)
    kept = d.between(1, min(2, x.rank - 1))
    if d.chance(0.4):
        return d.op("Reshape", x.name, d.integers(*[0] * kept, -1))
    shape = d.op("Shape", x.name)
    sizes = [d.op("Gather", shape, d.constant(axis, np.int64)) for axis in range(kept)]
    lifted = [d.with_axes("Unsqueeze", size, [0], 13) for size in sizes]
    return d.op("Reshape", x.name, d.op("Concat", *lifted, d.integers(-1), axis=0))


def change_rank(d: Draft, x: Tensor) -> str:
    single = [axis for axis in x.fixed_axes if x.shape[axis] == 1]
    if single and d.chance(0.5):
        return d.with_axes("Squeeze", x.name, [d.pick(*single)], 13)
    require(x.rank < 5)
    return d.with_axes("Unsqueeze", x.name, [d.between(1, x.rank)], 13)


def depth_and_space(d: Draft, x: Tensor) -> str:
    require(x.rank == 4)
    return d.op(d.pick("DepthToSpace", "SpaceToDepth"), x.name, blocksize=2)


def scale_by_size(d: Draft, x: Tensor) -> str:
    """Float arithmetic on a shape, as in attention's 1 / √d."""
    size = d.op("Gather", d.op("Shape", x.name), d.constant(x.rank - 1, np.int64))
    return d.op("Div", x.name, d.op("Sqrt", d.op("Cast", size, to=onnx.TensorProto.FLOAT)))


MOVEMENT = (
    *[concat] * 3,
    *[pad, reshape, resize, split] * 2,
    *(slice_, gather, transpose, change_rank, depth_and_space, scale_by_size),
)
