"""A layer's bias in the form that its integer kernel takes."""

from dataclasses import dataclass

import numpy as np

from quantline.quantize.weights import RoundedWeight, coarsened
from quantline.signature import Array
from quantline.targets.schema import Target

_BIAS_LIMIT = 2**30  # leaves half of int32 for the sum of products


@dataclass(frozen=True)
class IntegerBias:
    values: Array
    scale: Array


def for_kernel(
    weight: RoundedWeight, input_scale: float, target: Target
) -> tuple[RoundedWeight, IntegerBias | None]:
    """The weight, coarsened if the kernel's sums need it, and the bias unless it stays float."""
    if weight.bias is None or target.weights.bias == "float32":
        return weight, None
    bias = weight.bias.astype(np.float64)
    weight = _with_room_for_bias(weight, bias, input_scale)
    scale = np.float32(input_scale) * weight.scale
    if scale.ndim:  # the groups of a ConvTranspose share their weight scales
        scale = np.tile(scale, bias.size // scale.size)
    return weight, IntegerBias(np.rint(bias / scale).astype(np.int32), np.asarray(scale))


def _with_room_for_bias(weight: RoundedWeight, bias: Array, input_scale: float) -> RoundedWeight:
    """Coarsens the rows whose bias, at input scale × weight scale, would overflow int32."""
    needed = np.abs(bias) / (input_scale * _BIAS_LIMIT)
    needed = needed.reshape(-1, weight.scale.size).max(axis=0).reshape(weight.scale.shape)
    return coarsened(weight, needed)
