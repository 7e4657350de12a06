"""Cosine, L2, PSNR and SSIM of two finite arrays of one shape. The baseline comes first."""

import math

import numpy as np
from scipy import ndimage

from quantline.signature import Array

_SIGMA, _RADIUS = 1.5, 5
SSIM_WINDOW = 2 * _RADIUS + 1


class UndefinedError(Exception):
    """A metric has no value for this pair. The message says why."""


def cosine(baseline: Array, other: Array) -> float:
    """Return the cosine. Zeros have no direction: they score 1 against zeros, and else 0."""
    lengths = _norm(baseline), _norm(other)
    if not all(lengths):
        return float(not any(lengths))
    return float(np.clip(np.vdot(baseline / lengths[0], other / lengths[1]), -1, 1))


def l2(baseline: Array, other: Array) -> float:
    return _norm(baseline - other)


def psnr(baseline: Array, other: Array, span: float) -> float:
    """Return 20 log10(span / RMSE), which is infinite for equal arrays."""
    error = l2(baseline, other) / math.sqrt(baseline.size)
    return 20 * (math.log10(span) - math.log10(error)) if error else math.inf


def ssim(baseline: Array, other: Array, span: float) -> float:
    """Return the mean SSIM over planes (the last two axes) and whole Gaussian windows."""
    if baseline.ndim < 2 or min(baseline.shape[-2:]) < SSIM_WINDOW:
        raise UndefinedError(f"it needs planes of {SSIM_WINDOW}×{SSIM_WINDOW} or more")
    planes = (array.reshape(-1, *array.shape[-2:]) for array in (baseline, other))
    return float(np.mean([_plane_ssim(x / span, y / span) for x, y in zip(*planes, strict=True)]))


def _plane_ssim(x: Array, y: Array) -> float:
    def local_mean(values: Array) -> Array:
        blurred = ndimage.gaussian_filter(values, _SIGMA, radius=_RADIUS)
        return np.asarray(blurred[_RADIUS:-_RADIUS, _RADIUS:-_RADIUS])

    # SSIM = (1 − (mx − my)² / (mx² + my² + c1)) × (1 − var(x − y) / (var x + var y + c2))
    centre = x.mean()  # variances lose their digits far from zero
    x, y = x - centre, y - centre
    mean_x, mean_y = local_mean(x), local_mean(y)
    shift = (mean_x - mean_y) ** 2
    variances = local_mean(x * x + y * y) - mean_x**2 - mean_y**2
    luminance = 1 - shift / ((mean_x + centre) ** 2 + (mean_y + centre) ** 2 + 0.01**2)
    structure = 1 - (local_mean((x - y) ** 2) - shift) / (variances + 0.03**2)
    return float(np.mean(luminance * structure))


def _norm(values: Array) -> float:
    peak = float(np.abs(values).max())  # dividing by it keeps the squares in range
    return peak * float(np.linalg.norm(values.ravel() / peak)) if peak else 0.0
