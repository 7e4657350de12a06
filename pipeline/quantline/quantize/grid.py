"""From a real range to a scale and zero point, and the rounding that ONNX defines."""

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
    span = (high - low) or 1.0  # any scale holds a tensor that is always 0
    scale = float(np.float32(max(span / step_count(activations), MIN_SCALE)))
    middle = (limits.min + limits.max + 1) // 2
    zero_point = middle if activations.symmetric else limits.min + round(-low / scale)
    return TensorPlan(dtype=activations.dtype, scale=scale, zero_point=zero_point)


def quantize(values: Array, tensor: TensorPlan) -> Array:
    limits = np.iinfo(tensor.dtype)
    with np.errstate(over="ignore"):
        steps = np.rint(np.asarray(values, np.float32) / np.float32(tensor.scale))
    return np.asarray(np.clip(steps + tensor.zero_point, limits.min, limits.max), tensor.dtype)


def dequantize(values: Array, tensor: TensorPlan) -> Array:
    return (values.astype(np.float32) - tensor.zero_point) * np.float32(tensor.scale)


def clamps_like(tensor: TensorPlan, low: float, high: float) -> bool:
    """Whether quantizing gives the same integers with and without clipping to [low, high]."""
    limits = np.iinfo(tensor.dtype)
    return bool((quantize(np.array([low, high]), tensor) == [limits.min, limits.max]).all())
