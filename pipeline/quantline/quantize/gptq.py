"""GPTQ: rounds weights so that those still to come make up for each rounding error.

The error of a row is e·H·eᵀ, with the Hessian H = E[x·xᵀ] of its input x. With H = U·D·Uᵀ and
U unit upper triangular, rounding wⱼ + Σᵢ<ⱼ eᵢ·Uᵢⱼ in turn leaves only the small terms D. This is
GPTQ (Frantar et al., 2022) in a form that needs one Cholesky factor and no inverse.
"""

import numpy as np

from quantline.calibrate.hessian import Hessian
from quantline.calibrate.statistics import Channels
from quantline.graph.layers import Layer
from quantline.quantize.weights import LIMIT, RoundedWeight, WeightFormat, spread_scale
from quantline.signature import Array

_DAMPING = 0.05  # of the diagonal, since H comes from a sample
_FLOOR_DAMPING = 0.15  # of a typical diagonal element
_CHUNK = 64  # columns that take earlier errors in through one matrix product


def round_gptq(
    layer: Layer,
    scale: Array,
    hessian: Hessian,
    input_factors: Array,
    form: WeightFormat,
    correct_bias: bool = True,
    channels: Channels | None = None,
) -> RoundedWeight:
    """Round with GPTQ. `input_factors` are equalization's, applied after the Hessian was taken.

    `channels` has all values of the input, where the Hessian's sample may have missed rare ones.
    """
    groups = layer.groups
    divisor = layer.spread(input_factors.astype(np.float32))[:: layer.channels // groups]
    # The Hessian goes by channel and then by tap, and the rows the other way round.
    by_channel = np.arange(divisor.shape[1]).reshape(-1, layer.input_channels // groups).T.ravel()
    mean = (hessian.total / hessian.count)[:, np.argsort(by_channel)]
    # Where the bias takes the mean error, only the variation around the mean matters.
    correct_bias = correct_bias and layer.bias_slot is not None
    centre = mean if correct_bias else np.zeros_like(mean)
    power = np.zeros_like(mean)
    if channels:
        mean, power = _mean_and_variance(layer, channels, mean)
    exact = layer.rows().reshape(groups, -1, mean.shape[1])
    step = spread_scale(scale, mean.shape[1])
    step = np.broadcast_to(step, (layer.channels, step.shape[1])).reshape(*exact.shape[:2], -1)
    integers, start = np.empty(exact.shape, form.dtype), 0
    limits = 0 if layer.is_filter_bank else -form.limit, form.limit
    for block in hessian.blocks:
        columns = by_channel[start : (start := start + block.shape[1])]
        part, inverse = centre[:, columns], 1 / divisor[:, columns]
        centred = block / np.float32(hessian.count)
        centred -= part[:, :, None] * part[:, None]
        diagonal = np.einsum("gii->gi", centred)
        np.maximum(diagonal, power[:, columns], out=diagonal)
        if (inverse != 1).any():
            centred *= inverse[:, :, None] * inverse[:, None]
        steps = step if step.shape[2] == 1 else step[:, :, columns]
        integers[:, :, columns] = _round_block(exact[:, :, columns], steps, centred, limits)
    rows = integers.reshape(layer.channels, -1)
    if form.limit_pairs:
        _pull_pairs_in(rows)
    if not correct_bias:
        return RoundedWeight(rows, scale, layer.bias)
    shift = ((exact - integers * step) @ (mean / divisor)[:, :, None]).ravel()
    return RoundedWeight(rows, scale, shift if layer.bias is None else layer.bias + shift)


def _mean_and_variance(layer: Layer, channels: Channels, sampled: Array) -> tuple[Array, Array]:
    """Give each element of the input vectors its channel's, less the share that is padding."""
    mean, variance = (
        layer.spread(array.astype(np.float32))[:: layer.channels // layer.groups]
        for array in (channels.mean, channels.variance)
    )
    if not layer.is_padded:
        return mean, variance
    by_tap = layer.groups, -1, layer.input_channels // layer.groups
    products, squares = ((a * mean).reshape(by_tap).sum(axis=(0, 2)) for a in (sampled, mean))
    inside = np.clip(products / (squares + 1e-30), 0, 1).repeat(by_tap[2])  # by least squares
    return mean * inside, variance * inside


def _round_block(weights: Array, steps: Array, hessian: Array, limits: tuple[int, int]) -> Array:
    """Round [groups, rows, columns] weights, given a [groups, columns, columns] Hessian."""
    size = weights.shape[2]
    diagonal = np.maximum(np.einsum("gii->gi", hessian), 0)
    # An input that was quiet on the samples may not stay so; it must not soak up all the error.
    typical = np.median(diagonal, axis=1) + 0.01 * diagonal.mean(axis=1)
    floor = _FLOOR_DAMPING * typical[:, None] + 1e-20
    np.einsum("gii->gi", hessian)[...] = diagonal * (1 + _DAMPING) + floor
    rising = np.argsort(diagonal.mean(axis=0), kind="stable")
    order = rising[::-1]  # the most telling inputs first, while most weights can still adapt
    try:
        lower = np.linalg.cholesky(hessian.take(rising, axis=1).take(rising, axis=2))
    except np.linalg.LinAlgError:
        lower = np.array(np.nan)
    if not np.isfinite(lower).all():
        return np.asarray(np.clip(np.rint(weights / steps), *limits))
    lower /= np.einsum("gii->gi", lower)[:, None].copy()
    feedback = np.ascontiguousarray(lower[:, ::-1, ::-1].transpose(0, 2, 1))  # Uᵀ

    # In units of a step. Where a row's steps differ, an error is converted back before it spreads.
    exact = (weights / steps).transpose(0, 2, 1).take(order, axis=1)
    step = steps.transpose(0, 2, 1).take(order, axis=1) if steps.shape[2] > 1 else None
    integers, errors = np.empty_like(exact), np.empty_like(exact)
    for start in range(0, size, _CHUNK):
        chunk = slice(start, min(start + _CHUNK, size))
        carried = feedback[:, chunk, :start] @ errors[:, :start]
        for j in range(chunk.start, chunk.stop):
            aim = (feedback[:, j, None, start:j] @ errors[:, start:j])[:, 0]
            aim += carried[:, j - start]
            if step is not None:
                aim /= step[:, j]
            aim += exact[:, j]
            integer = np.rint(aim, out=aim).clip(*limits, out=integers[:, j])
            error = np.subtract(exact[:, j], integer, out=errors[:, j])
            if step is not None:
                error *= step[:, j]
    return np.asarray(integers.take(np.argsort(order), axis=1).transpose(0, 2, 1))


def _pull_pairs_in(rows: Array) -> None:
    """Keep the sum of two adjacent weights within 128, which GPTQ can push it past."""
    first, second = rows[:, :-1:2], rows[:, 1::2]
    total = first.astype(np.int16) + second
    excess = total - np.clip(total, -LIMIT - 1, LIMIT + 1)
    first -= (excess // 2).astype(np.int8)
    second -= (excess - excess // 2).astype(np.int8)
