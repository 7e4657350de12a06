"""How the search judges outputs, without labels.

Each slice's noise counts relative to that slice's own signal, so scores cannot die unseen beside
boxes. A slice's largest values count once more on their own, since they make the decisions: the
top classes, the confident detections, the inside of a mask.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantline.analysis.compare import is_numeric
from quantline.analysis.metrics import LIMIT_DB, aligned
from quantline.analysis.slices import OutputError, Slice
from quantline.signature import Array

Outputs = Mapping[str, Array]
_DECISIVE_SHARE = 0.01
_FLOOR = 10 ** (-LIMIT_DB / 10)


@dataclass(frozen=True)
class Score:
    noise: Array  # [samples, slices, (all values, decisive values)], relative to the signal

    @property
    def loss(self) -> float:
        return float(self.noise.mean())

    @property
    def sqnr_db(self) -> float:
        """Of the worst slice."""
        return -10 * math.log10(self.noise[:, :, 0].mean(axis=0).max() + _FLOOR)

    def gain_over(self, other: "Score") -> float:
        """In dB. The pooled gain can hang on one sample, and the typical gain can miss a rare
        disaster, so this is their mean."""
        own, others = (score.noise.mean(axis=(1, 2)) + _FLOOR for score in (self, other))
        return float(5 * (np.log10(others.mean() / own.mean()) + np.log10(others / own).mean()))


class Objective:
    def __init__(self, references: Sequence[Outputs]) -> None:
        self.parts: list[tuple[str, Slice]] = []
        for name in (name for name, output in references[0].items() if is_numeric(output)):
            error = OutputError(name)
            for reference in references:
                error.add(reference[name], reference[name])
            self.parts += [(name, part) for part in error.slices()]
        silence = [{name: np.zeros_like(r[name]) for name, _ in self.parts} for r in references]
        signal = np.mean(list(map(self._energies, references, silence)), axis=0)
        self._signal = np.where(signal > 0, signal, 1)

    def noise(self, reference: Outputs, candidate: Outputs) -> Array:
        """One sample's row of a `Score`."""
        worst = 1 / _FLOOR
        relative = self._energies(reference, candidate) / self._signal
        return np.asarray(np.minimum(np.nan_to_num(relative, nan=worst), worst))

    def _energies(self, reference: Outputs, candidate: Outputs) -> Array:
        energies = np.zeros((len(self.parts), 2))
        for row, (name, part) in zip(energies, self.parts, strict=True):
            expected, actual = (
                part.of(a).ravel() for a in aligned(reference[name], candidate[name])
            )
            if expected.size:
                squares = np.square(actual - expected)
                rank = int(expected.size * (1 - _DECISIVE_SHARE))
                row[:] = (
                    squares.sum(),
                    squares[expected >= np.partition(expected, rank)[rank]].sum(),
                )
        return energies
