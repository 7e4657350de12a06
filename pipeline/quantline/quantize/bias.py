"""A layer's bias in the form that its integer kernel takes."""

import math
from dataclasses import replace

import numpy as np

from quantline.quantize.grid import MIN_SCALE
from quantline.quantize.weights import LIMIT, IntegerBias, RoundedWeight, coarsened
from quantline.signature import Array
from quantline.targets.schema import Target
from quantline.targets.shifts import bias_bound, position

_BIAS_LIMIT = 2**30  # leaves half of int32 for the sum of products


def for_kernel(
    weight: RoundedWeight,
    input_scale: float,
    result_scale: float | None,
    target: Target,
    is_leaky: bool,
) -> RoundedWeight:
    """Add the integer bias that the target's kernel takes, and coarsen the weight to fit it."""
    shifts = target.shifts
    if shifts and result_scale:
        weight = coarsened(weight, result_scale / input_scale / 2.0 ** shifts.layer[1])
    if weight.bias is None or target.weights.bias == "float32":
        return weight
    bias = weight.bias.astype(np.float64)
    if target.weights.bias == "int8":
        return _with_byte_bias(weight, bias, input_scale, result_scale, target, is_leaky)
    # Coarsen the rows whose bias, at input scale × weight scale, would overflow int32.
    needed = (np.abs(bias) / (input_scale * _BIAS_LIMIT)).reshape(-1, weight.scale.size)
    weight = coarsened(weight, needed.max(axis=0).reshape(weight.scale.shape))
    scale = np.float32(input_scale) * weight.scale
    if scale.ndim:  # the groups of a ConvTranspose share their weight scales
        scale = np.tile(scale, bias.size // scale.size)
    stored = IntegerBias(np.rint(bias / scale).astype(np.int32), np.asarray(scale))
    return replace(weight, integer_bias=stored)


def _with_byte_bias(
    weight: RoundedWeight,
    bias: Array,
    input_scale: float,
    result_scale: float | None,
    target: Target,
    is_leaky: bool,
) -> RoundedWeight:
    """Add an int8 bias on a scale of its own, which the kernel shifts to that of the products."""
    scale = max(float(np.abs(bias).max()) / LIMIT, MIN_SCALE)
    if target.weights.power_of_two:
        scale = 2.0 ** math.ceil(math.log2(scale))
    if shifts := target.shifts:
        weight = coarsened(weight, scale / input_scale / 2.0**shifts.bias)
        product = position(input_scale * float(weight.scale.min()))
        result = position(result_scale) if result_scale else product - shifts.layer[1]
        scale = max(scale, 2.0 ** (bias_bound(product, result, 0, shifts, is_leaky).low - product))
    stored = IntegerBias(np.rint(bias / scale).astype(np.int8), np.array(scale, np.float32))
    return replace(weight, integer_bias=stored)
