"""Rounding a layer's weights to integers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantline.graph.layers import ALL_ROWS, Layer
from quantline.quantize.grid import MIN_SCALE
from quantline.signature import Array

LIMIT = 127
BLOCK = 32  # neighbouring 4-bit weights of a row that share a scale


@dataclass(frozen=True)
class IntegerBias:
    values: Array
    scale: Array


@dataclass(frozen=True)
class RoundedWeight:
    rows: Array  # integers, as `Layer.rows`
    scale: Array  # one for all, one for each row, or [rows, blocks]
    bias: Array | None  # in float, with any bias correction
    integer_bias: IntegerBias | None = None  # for a kernel that takes it so
    columns: Array | None = None  # a factor for each, in a table with another layer's integers

    def real_bias(self) -> Array | None:
        stored = self.integer_bias
        return stored.values * stored.scale if stored else self.bias

    def real_rows(self, which: slice = ALL_ROWS) -> Array:
        scale = np.broadcast_to(spread_scale(self.scale, self.rows.shape[1]), self.rows.shape)
        real = np.asarray(self.rows[which] * scale[which], np.float32)
        return real if self.columns is None else real * self.columns


@dataclass(frozen=True)
class WeightFormat:
    bits: int = 8
    per_channel: bool = True
    limit_pairs: bool = False
    power_of_two: bool = False
    either_pairing: bool = False  # the kernel may pair a weight with either neighbour

    @property
    def limit(self) -> int:
        return (1 << self.bits - 1) - 1

    @property
    def dtype(self) -> type[np.signedinteger]:
        return np.int16 if self.bits > 8 else np.int8

    def scales(self, rows: Array) -> Array:
        """Return the finest scales that clip nothing, but for blocks and powers of two.

        Without VNNI, x86 adds neighbouring uint8 × int8 products in 16 bits. That is exact while
        the two weights sum to at most 128 in size, since 255 · 128 < 2¹⁵. Large weights are seldom
        neighbours, so `limit_pairs` costs far less than the usual cut to 7 bits.
        """
        if self.bits == 4:
            return self._block_scales(rows)
        peak = np.maximum(rows.max(axis=1), -rows.min(axis=1))
        if self.limit_pairs and rows.shape[1] > 1:
            stride = 1 if self.either_pairing else 2
            sums = rows[:, :-1:stride] + rows[:, 1::stride]
            peak = np.maximum(peak, np.abs(sums).max(axis=1))
        # An all-zero row takes the largest scale, which leaves its bias the most room.
        peak = np.where(peak > 0, peak, peak.max() or 1) if self.per_channel else peak.max() or 1
        scale = np.asarray(np.maximum(peak / self.limit, MIN_SCALE), np.float32)
        if not self.power_of_two:
            return scale
        scale = np.asarray(2 ** np.ceil(np.log2(scale)), np.float32)
        if self.limit_pairs:
            return scale
        values = rows if self.per_channel else rows.ravel()
        return self._least_error(values, scale, (1, 1 / 2, 1 / 4))

    def _block_scales(self, rows: Array) -> Array:
        blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % BLOCK))).reshape(len(rows), -1, BLOCK)
        scale = np.maximum(np.abs(blocks).max(axis=2) / self.limit, MIN_SCALE)
        return self._least_error(blocks, scale, (1, 0.94, 0.88, 0.82))

    def _least_error(self, values: Array, scale: Array, factors: Sequence[float]) -> Array:
        """Return the multiple of each scale that rounds its last axis of `values` best."""
        errors = []
        for factor in factors:
            step = np.asarray(scale * np.float32(factor))[..., None]
            rounded = np.clip(np.rint(values / step), -self.limit, self.limit) * step
            errors.append(np.square(rounded - values).sum(axis=-1))
        return np.asarray(scale * np.array(factors)[np.argmin(errors, axis=0)], np.float32)


def spread_scale(scale: Array, width: int) -> Array:
    """Reshape the scale to broadcast against rows of that width."""
    return scale.repeat(BLOCK, axis=1)[:, :width] if scale.ndim == 2 else scale.reshape(-1, 1)


def round_nearest(
    rows: Array, scale: Array, form: WeightFormat, bias: Array | None = None
) -> RoundedWeight:
    steps = np.rint(rows / spread_scale(scale, rows.shape[1]))
    integers = np.clip(steps, -form.limit, form.limit).astype(form.dtype)
    return RoundedWeight(integers, scale, bias)


def with_corrected_bias(layer: Layer, weight: RoundedWeight, input_mean: Array) -> RoundedWeight:
    """Add (W − Wq) · E[x] to the bias: the mean error that rounding leaves in the output."""
    if not layer.regular or layer.bias_slot is None or layer.node.op_type == "ConvTranspose":
        return weight
    mean = layer.spread(input_mean.astype(np.float32))
    shift = ((layer.rows() - weight.real_rows()) * mean).sum(axis=1)
    return replace(weight, bias=shift if weight.bias is None else weight.bias + shift)


def with_offsets_in_bias(weight: RoundedWeight, offsets: Array) -> RoundedWeight:
    """Add Wq · m to the bias, for a layer that is given x − m in place of x."""
    shift = np.einsum("ij,j->i", weight.rows, offsets) * weight.scale
    return replace(weight, bias=shift if weight.bias is None else weight.bias + shift)


def coarsened(weight: RoundedWeight, least_scale: Array | float) -> RoundedWeight:
    if (least_scale <= weight.scale).all():
        return weight
    scale = np.asarray(np.maximum(weight.scale, least_scale), np.float32)
    rows = np.rint(weight.real_rows() / scale.reshape(-1, 1)).astype(weight.rows.dtype)
    return RoundedWeight(rows, scale, weight.bias)


def key_limit(limit_pairs: bool) -> int:
    """Return the largest integer for attention's keys; a limited pair may sum to 128 at most."""
    return (LIMIT + 1) // 2 if limit_pairs else LIMIT
