"""An output's error, as a whole and for each group of channels with a like range.

Boxes of up to 640 beside scores of up to 1 make the whole look perfect while every score is 0.
"""

from dataclasses import dataclass

import numpy as np

from quantline.metrics.signal import Energy, aligned
from quantline.signature import Array

_GAP = 8  # between the peaks of neighbouring groups
_MIN_SHARE = 0.05  # of the channels; fewer are outliers or dead units, not another kind of value
_MAX_CHANNELS = 1 << 16


@dataclass(frozen=True)
class Slice:
    label: str
    energy: Energy
    axis: int = 0
    channels: Array | None = None  # None is the whole output

    def of(self, output: Array) -> Array:
        if self.channels is None or self.channels.max() >= output.shape[self.axis]:
            return output
        return output.take(self.channels, self.axis)


class OutputError:
    """One output's error, as running sums for each index of each axis and for each sample."""

    def __init__(self, name: str, judged: bool = True) -> None:
        self.name, self.judged = name, judged
        self.total = Energy()
        self.by_sample: list[Energy] = []
        self.felt: OutputError | None = None  # of the values that the task reads
        self._sums: dict[int, Array] | None = None  # rows: signal, candidate, noise
        self._extremes: dict[int, Array] = {}  # rows: the reference's −minimum, maximum

    def add(self, reference: Array, candidate: Array) -> None:
        self.by_sample.append(Energy.between(reference, candidate))
        self.total += self.by_sample[-1]
        reference, candidate = aligned(reference, candidate)
        if not reference.size:
            return
        shape = reference.shape
        if self._sums is None:
            first = min(1, len(shape) - 1)  # past the batch axis
            axes = [a for a in range(first, len(shape)) if 1 < shape[a] <= _MAX_CHANNELS]
            self._sums = {axis: np.zeros((3, shape[axis])) for axis in axes}
            self._extremes = {axis: np.zeros((2, shape[axis])) for axis in axes}
        with np.errstate(over="ignore", invalid="ignore"):
            squares = [reference**2, candidate**2, (candidate - reference) ** 2]
        for axis, sums in list(self._sums.items()):
            if axis >= len(shape) or shape[axis] != sums.shape[1]:
                del self._sums[axis]  # an axis of varying length holds items, not channels
                continue
            others = tuple(a for a in range(len(shape)) if a != axis)
            sums += [square.sum(others) for square in squares]
            extremes = [-reference.min(others), reference.max(others)]
            self._extremes[axis] = np.maximum(self._extremes[axis], extremes)

    def slices(self) -> list[Slice]:
        """Return the groups along the axis with the widest gap in range; else the whole output."""
        best: list[Slice] = [Slice(self.name, self.total)]
        widest = 0.0
        for axis, sums in (self._sums or {}).items():
            groups, gap = group_by_range(*self._extremes[axis])
            if gap > widest:
                widest = gap
                best = [self._slice(axis, group, sums) for group in groups]
        return best

    def worst(self) -> Slice:
        return min(self.slices(), key=lambda item: item.energy.sqnr_db)

    def _slice(self, axis: int, channels: Array, sums: Array) -> Slice:
        ordered = np.sort(channels)
        runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1)
        spans = " ".join(f"{run[0]}:{run[-1] + 1}" for run in runs[:4])
        label = f"{self.name}[{':, ' * axis}{spans}{' …' if len(runs) > 4 else ''}]"
        return Slice(label, Energy(*sums[:, channels].sum(axis=1).tolist()), axis, channels)


def group_by_range(depth: Array, height: Array) -> tuple[list[Array], float]:
    """Cut the channels, sorted by peak, at each wide gap. Return the groups and the widest gap."""
    peaks = np.maximum(depth, height)
    # Probabilities are one kind of value, however rare a class is.
    probabilities = (depth <= 0) & (height <= 1)
    if probabilities.any():
        peaks = np.where(probabilities, peaks[probabilities].max(), peaks)
    order = np.argsort(-peaks, kind="stable")
    live = peaks[order][peaks[order] > 0]
    gaps = live[:-1] / live[1:]
    wide = np.flatnonzero(gaps >= _GAP) + 1
    cuts = [cut for cut in wide if live.size - cut >= _MIN_SHARE * peaks.size]
    return np.split(order, cuts), max((float(gaps[cut - 1]) for cut in cuts), default=0.0)
