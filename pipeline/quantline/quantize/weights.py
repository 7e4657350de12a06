"""Rounding a layer's weights to int8 and its bias to int32."""

from dataclasses import dataclass, replace

import numpy as np

from quantline.graph.layers import Layer
from quantline.quantize.grid import MIN_SCALE
from quantline.signature import Array

LIMIT = 127
_BIAS_LIMIT = 2**30  # leaves half of int32 for the sum of products


@dataclass(frozen=True)
class RoundedWeight:
    rows: Array  # int8, as `Layer.rows`
    scale: Array  # one for each row, or one for all
    bias: Array | None

    def real_rows(self) -> Array:
        return np.asarray(self.rows * self.scale.reshape(-1, 1))


def row_scales(rows: Array, per_channel: bool, limit_pairs: bool) -> Array:
    """The finest scales that clip nothing.

    Without VNNI, x86 adds neighbouring uint8 × int8 products in 16 bits. That is exact while the
    two weights sum to at most 128 in size, since 255 · 128 < 2¹⁵. Large weights are seldom
    neighbours, so `limit_pairs` costs far less than the usual cut to 7 bits.
    """
    peak = np.maximum(rows.max(axis=1), -rows.min(axis=1))
    if limit_pairs and rows.shape[1] > 1:
        peak = np.maximum(peak, np.abs(rows[:, :-1:2] + rows[:, 1::2]).max(axis=1))
    # An all-zero row takes the largest scale, which leaves its bias the most room.
    peak = np.where(peak > 0, peak, peak.max() or 1) if per_channel else peak.max() or 1
    return np.asarray(np.maximum(peak / LIMIT, MIN_SCALE), np.float32)


def round_nearest(layer: Layer, scale: Array) -> RoundedWeight:
    rows = np.rint(layer.rows() / scale.reshape(-1, 1)).astype(np.int8)
    return RoundedWeight(rows, scale, layer.bias)


def with_corrected_bias(layer: Layer, weight: RoundedWeight, input_mean: Array) -> RoundedWeight:
    """Adds (W − Wq) · E[x], the mean error that rounding the weights leaves in the output."""
    if not layer.regular or layer.bias_slot is None or layer.node.op_type == "ConvTranspose":
        return weight
    mean = layer.spread(input_mean.astype(np.float32))
    shift = ((layer.rows() - weight.real_rows()) * mean).sum(axis=1)
    return replace(weight, bias=shift if weight.bias is None else weight.bias + shift)


def with_room_for_bias(weight: RoundedWeight, input_scale: float) -> RoundedWeight:
    """Coarsens the rows whose bias, at input scale × weight scale, would overflow int32."""
    if weight.bias is None:
        return weight
    needed = np.abs(weight.bias.astype(np.float64)) / (input_scale * _BIAS_LIMIT)
    needed = needed.reshape(-1, weight.scale.size).max(axis=0).reshape(weight.scale.shape)
    if (needed <= weight.scale).all():
        return weight
    scale = np.asarray(np.maximum(weight.scale, needed), np.float32)
    rows = np.rint(weight.real_rows() / scale.reshape(-1, 1)).astype(np.int8)
    return RoundedWeight(rows, scale, weight.bias)
