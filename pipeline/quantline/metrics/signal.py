"""Cosine and SQNR from running sums, and the verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from quantline.signature import Array

Verdict = Literal["good", "degraded", "broken", "unverified"]
GOOD_DB, DEGRADED_DB = 20.0, 10.0
GOOD_AGREEMENT, DEGRADED_AGREEMENT = 90.0, 50.0  # in percent of the decisions
LIMIT_DB = 150.0  # float32 resolves no more; it also keeps the figures finite for JSON


@dataclass(frozen=True)
class Energy:
    """The sums Σ reference², Σ candidate² and Σ (candidate − reference)²."""

    signal: float = 0.0
    candidate: float = 0.0
    noise: float = 0.0

    @classmethod
    def between(cls, reference: Array, candidate: Array) -> "Energy":
        reference, candidate = aligned(reference, candidate)
        arrays = (reference, candidate, candidate - reference)
        return cls(*(float(np.vdot(array, array)) for array in arrays))

    def __add__(self, other: "Energy") -> "Energy":
        return Energy(
            self.signal + other.signal, self.candidate + other.candidate, self.noise + other.noise
        )

    @property
    def sqnr_db(self) -> float:
        if self.noise == 0:
            return LIMIT_DB
        if self.signal == 0 or not math.isfinite(self.noise):
            return -LIMIT_DB
        return float(np.clip(10 * math.log10(self.signal / self.noise), -LIMIT_DB, LIMIT_DB))

    @property
    def cosine(self) -> float:
        norms = math.sqrt(self.signal * self.candidate)
        if not 0 < norms < math.inf:
            return float(self.noise == 0)
        return float(np.clip((self.signal + self.candidate - self.noise) / (2 * norms), -1, 1))


def sqnr_interval(samples: Sequence[Energy]) -> tuple[float, float] | None:
    """Return the SQNR's 95% confidence interval, by Student's t on the jackknife."""
    from scipy.special import stdtrit

    signal, noise = (np.array([getattr(e, part) for e in samples]) for part in ("signal", "noise"))
    count = len(samples)
    with np.errstate(all="ignore"):
        whole = 10 * np.log10(signal.sum() / noise.sum())
        without_one = 10 * np.log10((signal.sum() - signal) / (noise.sum() - noise))
    if count < 3 or not np.isfinite(without_one).all():
        return None
    margin = stdtrit(count - 1, 0.975) * math.sqrt((count - 1) * without_one.var())
    low, high = np.clip([whole - margin, whole + margin], -LIMIT_DB, LIMIT_DB)
    return float(low), float(high)


def holds_labels(output: Array) -> bool:
    """Tell whether it holds indices, classes or flags, whose distance means nothing."""
    return output.dtype.kind == "b" or (output.dtype.kind in "iu" and output.dtype.itemsize >= 4)


def aligned(reference: Array, candidate: Array) -> tuple[Array, Array]:
    """Return both as float64 arrays of one shape.

    What one lacks (fewer detections, say) counts as 0. Where both hold the same NaN or infinity,
    that is no error of quantizing, and counts as 0 too. Labels become 1 where they agree, else 0.
    """
    are_labels = holds_labels(reference)
    reference, candidate = (np.atleast_1d(a).astype(np.float64) for a in (reference, candidate))
    if reference.shape != candidate.shape:
        if reference.ndim != candidate.ndim:
            reference, candidate = reference.ravel(), candidate.ravel()
        shape = np.maximum(reference.shape, candidate.shape)
        reference, candidate = (
            np.pad(array, [(0, gap) for gap in shape - array.shape])
            for array in (reference, candidate)
        )
    if are_labels:
        return np.ones_like(reference), (reference == candidate).astype(np.float64)
    odd = ~np.isfinite(reference)
    if odd.any():
        same = odd & ((reference == candidate) | (np.isnan(reference) & np.isnan(candidate)))
        reference, candidate = np.where(odd, 0, reference), np.where(same, 0, candidate)
        candidate[odd & ~same] = np.nan
    return reference, candidate


def verdict_for(sqnr_db: float) -> Verdict:
    return "good" if sqnr_db >= GOOD_DB else "degraded" if sqnr_db >= DEGRADED_DB else "broken"
