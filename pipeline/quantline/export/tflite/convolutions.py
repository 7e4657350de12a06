"""Conv and ConvTranspose."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantline.export.tflite.builder import Builder
from quantline.export.tflite.layout import View, channels_last
from quantline.export.tflite.subgraph import Tensor
from quantline.export.tflite.translation import (
    ONLY_FLOAT,
    Translation,
    Unwritable,
)
from quantline.export.tflite.weights import Weight, weight_of
from quantline.export.tflite.windows import as_image, as_rank, padding_for
from quantline.graph.editing import attribute, operand
from quantline.graph.qdq import real_constant
from quantline.graph.windows import Window, windows_of
from quantline.quantize.plan import TensorPlan
from quantline.signature import Array


def conv(t: Translation, node: ir.Node) -> View:
    builder, (weight, bias) = t.builder, _parameters(node, 0)
    rank, groups = weight.values.ndim, attribute(node, "group", 1)
    x, grid = t.first_operand(node, weight.types if rank < 5 else ONLY_FLOAT)
    x = channels_last(builder, x)
    windows = windows_of(node, x.shape[2:], weight.values.shape[2:])
    weight = weight.rearranged(lambda w: np.moveaxis(w, 1, -1))
    if rank == 5:
        return x.of(_conv_3d(builder, x.tensor, _ungrouped(weight, groups), bias, windows))
    if rank == 3:
        windows, weight = [Window(1), *windows], weight.rearranged(lambda w: w[:, None])
    image, padding = padding_for(builder, as_image(builder, x.tensor), windows)
    channels, options = len(weight.values), _steps(windows, with_dilation=True)
    if groups == x.shape[1] > 1:
        code, options["depthMultiplier"] = "DEPTHWISE_CONV_2D", channels // groups
        kernel = weight.rearranged(lambda w: np.moveaxis(w, -1, 1)).stored(builder, bool(grid), -1)
    else:
        code, kernel = "CONV_2D", weight.stored(builder, bool(grid))
    shape = (x.shape[0], *(window.count for window in windows), channels)
    inputs = [image, kernel, weight.bias(builder, bias, image)]
    result = builder.add(code, inputs, shape, grid, padding=padding, **options)
    t.fusable[node.outputs[0]] = builder.producers[result]
    return x.of(as_rank(builder, result, rank))


def _conv_3d(
    builder: Builder, x: Tensor, weight: Weight, bias: Array | None, windows: list[Window]
) -> Tensor:
    x, padding = padding_for(builder, x, windows)
    inputs = [x, weight.stored(builder, False, -1), weight.bias(builder, bias, x)]
    shape = (x.shape[0], *(window.count for window in windows), len(weight.values))
    options = _steps(windows, with_dilation=True)
    return builder.add("CONV_3D", inputs, shape, padding=padding, **options)


def conv_transpose(t: Translation, node: ir.Node) -> View:
    builder, (weight, bias) = t.builder, _parameters(node, 1)
    rank, groups = weight.values.ndim, attribute(node, "group", 1)
    x, grid = t.first_operand(node, weight.types if rank < 5 else ONLY_FLOAT)
    x = channels_last(builder, x)
    windows, kept = _transposed_windows(node, x.shape[2:], weight.values.shape[2:])
    weight = _ungrouped(_by_group(weight, groups), groups)
    weight = weight.rearranged(lambda w: _spread_out(w, windows, kept))
    if rank == 3:
        windows, kept = [Window(1), *windows], [range(1), *kept]
        weight = weight.rearranged(lambda w: w[:, None])
    image, taps = as_image(builder, x.tensor), weight.values.shape[1:-1]
    if rank == 4 and not builder.for_npu and len({*taps, *(w.stride for w in windows)}) == 1:
        result = _conv_and_spread(builder, image, weight, bias, grid)
        return x.of(builder.sliced(result, dict(enumerate(kept, 1))))
    sizes = [(w.size - 1) * w.stride + k for w, k in zip(windows, taps, strict=True)]
    is_same = all(
        k >= w.stride and one == range((k - w.stride) // 2, (k - w.stride) // 2 + w.size * w.stride)
        for w, k, one in zip(windows, taps, kept, strict=True)
    )
    if is_same and sizes != list(map(len, kept)):
        padding, sizes, kept = "SAME", list(map(len, kept)), []
    else:
        padding = "VALID"
    shape = (x.shape[0], *sizes, len(weight.values))
    code, axis = ("CONV_3D_TRANSPOSE", -2) if rank == 5 else ("TRANSPOSE_CONV", 0)
    kernel = weight.stored(builder, bool(grid), axis)
    inputs = [builder.ints(shape), kernel, image, weight.bias(builder, bias, image)]
    options = _steps(windows, with_dilation=False)
    result = builder.add(code, inputs, shape, grid or "float32", padding=padding, **options)
    return x.of(as_rank(builder, builder.sliced(result, dict(enumerate(kept, 1))), rank))


def _conv_and_spread(
    builder: Builder, x: Tensor, weight: Weight, bias: Array | None, grid: TensorPlan | None
) -> Tensor:
    """Where the taps do not overlap, a 1×1 convolution makes each pixel's block far faster."""
    (batch, height, width, depth), (channels, side, *_) = x.shape, weight.values.shape
    values = np.moveaxis(weight.values, 0, 2).reshape(-1, 1, 1, depth)
    is_shared = weight.scale is None or weight.scale.size == 1
    weight = Weight(
        values, weight.scale if is_shared else np.tile(np.asarray(weight.scale), side**2)
    )
    stored_bias = weight.bias(builder, None if bias is None else np.tile(bias, side**2), x)
    inputs = [x, weight.stored(builder, bool(grid)), stored_bias]
    options = {"padding": "VALID", "strideH": 1, "strideW": 1}
    blocks = builder.add("CONV_2D", inputs, (batch, height, width, len(values)), grid, **options)
    rows = builder.reshape(blocks, (batch * height, width, side, side * channels))
    shape = (batch, height * side, width * side, channels)
    return builder.reshape(builder.transpose(rows, (0, 2, 1, 3)), shape)


def _parameters(node: ir.Node, channel_axis: int) -> tuple[Weight, Array | None]:
    weight, bias = weight_of(node.inputs[1], channel_axis), real_constant(operand(node, 2))
    if weight is None or (bias is None and operand(node, 2) is not None):
        raise Unwritable("its weight or bias is not a constant")
    if weight.values.ndim > 5:
        raise Unwritable("it has more than three spatial axes")
    return weight, bias


def _steps(windows: list[Window], with_dilation: bool) -> dict[str, int]:
    named = list(zip("DHW"[-len(windows) :], windows, strict=True))
    dilations = {f"dilation{letter}Factor": window.dilation for letter, window in named}
    strides = {f"stride{letter}": window.stride for letter, window in named}
    return strides | dilations if with_dilation else strides


def _by_group(weight: Weight, groups: int) -> Weight:
    """Turn [outputs / groups, inputs, …] into [outputs, …, inputs / groups], as a Conv has it."""
    values = np.moveaxis(np.concatenate(np.split(weight.values, groups, axis=1)), 1, -1)
    is_shared = weight.scale is None or weight.scale.size == 1
    return Weight(values, weight.scale if is_shared else np.tile(np.asarray(weight.scale), groups))


def _ungrouped(weight: Weight, groups: int) -> Weight:
    """Let each output read all inputs, with zeros for those of other groups."""
    parts = np.split(weight.values, groups)
    width, lead = parts[0].shape[-1], [(0, 0)] * (weight.values.ndim - 1)
    ends = [(group * width, (groups - 1 - group) * width) for group in range(groups)]
    padded = [np.pad(part, [*lead, end]) for part, end in zip(parts, ends, strict=True)]
    return replace(weight, values=np.concatenate(padded))


def _transposed_windows(
    node: ir.Node, sizes: tuple[int, ...], kernel: tuple[int, ...]
) -> tuple[list[Window], list[range]]:
    """Also return, for each axis, the part of the unpadded result that ONNX keeps."""
    windows, kept, rank = windows_of(node, sizes, kernel), [], len(sizes)
    mode, wanted = attribute(node, "auto_pad", "NOTSET"), attribute(node, "output_shape")
    for axis, window in enumerate(windows):
        extra = attribute(node, "output_padding", [0] * rank)[axis]
        whole = (window.size - 1) * window.stride + window.reach + extra
        start, count = window.before, whole - window.before - window.after
        if wanted or mode.startswith("SAME"):
            count = wanted[axis - rank] if wanted else min(whole, window.size * window.stride)
            start = max(0, whole - count + (mode != "SAME_UPPER")) // 2
        kept.append(range(start, start + count))
    return windows, kept


def _spread_out(values: Array, windows: list[Window], kept: list[range]) -> Array:
    """Write dilation, and any result beyond the last tap, as zeros in the kernel."""
    taps = [
        max(window.reach, one.stop - (window.size - 1) * window.stride)
        for window, one in zip(windows, kept, strict=True)
    ]
    spread = np.zeros((len(values), *taps, values.shape[-1]), values.dtype)
    spread[:, *(slice(0, window.reach, window.dilation) for window in windows)] = values
    return spread
