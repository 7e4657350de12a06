"""From a real range to a scale and zero point, and the rounding that ONNX defines."""

import math

import numpy as np

from quantline.quantize.plan import TensorPlan
from quantline.signature import Array
from quantline.targets.schema import Activations

# Kernels multiply and divide up to three scales in float32; this keeps the results normal.
MIN_SCALE = 1e-12


def step_count(activations: Activations) -> int:
    limits = np.iinfo(activations.dtype)
    return limits.max - limits.min - activations.symmetric


def tensor_plan(low: float, high: float, activations: Activations) -> TensorPlan:
    limits = np.iinfo(activations.dtype)
    low, high = min(low, 0.0), max(high, 0.0)
    if activations.symmetric:
        high = max(-low, high)
        low = -high
    span = max((high - low) or 1.0, activations.min_range)  # any scale holds a tensor of zeros
    scale = float(np.float32(max(span / step_count(activations), MIN_SCALE)))
    if activations.power_of_two:  # the margin keeps a power of two from being rounded up
        scale = 2.0 ** math.ceil(math.log2(scale) - 1e-6)
    middle = (limits.min + limits.max + 1) // 2
    zero_point = middle if activations.symmetric else limits.min + round(-low / scale)
    return TensorPlan(dtype=activations.dtype, scale=scale, zero_point=zero_point)


def real_range(tensor: TensorPlan) -> tuple[float, float]:
    limits = np.iinfo(tensor.dtype)
    low, high = ((end - tensor.zero_point) * tensor.scale for end in (limits.min, limits.max))
    return low, high


def retyped(tensor: TensorPlan, activations: Activations) -> TensorPlan:
    """Move the grid to the type of `activations`, exactly if possible, else over the same range."""
    own, other = np.iinfo(tensor.dtype), np.iinfo(activations.dtype)
    zero_point = tensor.zero_point - own.min + other.min
    moved = TensorPlan(dtype=activations.dtype, scale=tensor.scale, zero_point=zero_point)
    centred = zero_point == (other.min + other.max + 1) // 2
    keeps_zero = centred or not activations.symmetric
    is_power_of_two = math.frexp(tensor.scale)[0] == 0.5
    keeps_scale = is_power_of_two or not activations.power_of_two
    if own.bits == other.bits and keeps_zero and keeps_scale:
        return moved
    return tensor_plan(*real_range(tensor), activations)


def widened(tensor: TensorPlan, activations: Activations) -> TensorPlan:
    """Return the 16-bit grid over the same range."""
    return retyped(tensor, activations.with_bits(16) or activations)


def quantize(values: Array, tensor: TensorPlan) -> Array:
    limits = np.iinfo(tensor.dtype)
    with np.errstate(over="ignore", invalid="ignore"):  # ONNX leaves the result for NaN open
        steps = np.rint(np.asarray(values, np.float32) / np.float32(tensor.scale))
        return np.asarray(np.clip(steps + tensor.zero_point, limits.min, limits.max), tensor.dtype)


def dequantize(values: Array, tensor: TensorPlan) -> Array:
    return (values.astype(np.float32) - tensor.zero_point) * np.float32(tensor.scale)


def clamps_like(tensor: TensorPlan, low: float, high: float) -> bool:
    """Tell whether quantizing gives the same integers with and without clipping to the range."""
    limits = np.iinfo(tensor.dtype)
    return bool((quantize(np.array([low, high]), tensor) == [limits.min, limits.max]).all())
