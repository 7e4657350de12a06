"""The metric that the search steers by: the outputs' noise, relative to their signal.

Each slice's noise counts relative to that slice's own signal, so scores cannot die unseen beside
boxes. A second measure covers the values that make the decisions. For probabilities it is the
error in log-odds, which shows a shrinking margin long before a rare sample flips. For other values
it is the error in the largest hundredth, such as the top classes.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from quantline.data.samples import Item, Sample
from quantline.metrics.amplification import log_odds
from quantline.metrics.metric import Felt, Metric
from quantline.metrics.output_kinds import are_shares
from quantline.metrics.outputs import judged_outputs
from quantline.metrics.selections import paired
from quantline.metrics.signal import LIMIT_DB, aligned, holds_labels
from quantline.metrics.slices import OutputError, Slice
from quantline.signature import Array, Outputs

_DECISIVE_SHARE = 0.01
_CERTAIN = 1e-3  # probabilities nearer to 0 or 1 than this decide alike
_FLOOR = 10 ** (-LIMIT_DB / 10)


@dataclass(frozen=True)
class NoiseScore:
    noise: Array  # [samples, slices, (all values, decisive values)], relative to the signal
    relative_time: float | None = None

    @property
    def sqnr_db(self) -> float:
        """The SQNR of the worst slice."""
        return -10 * math.log10(self.noise[:, :, 0].mean(axis=0).max() + _FLOOR)

    @property
    def mean_db(self) -> float:
        """The samples' mean SQNR, which no single one sways much."""
        return float(-10 * np.log10(self.noise.mean(axis=(1, 2)) + _FLOOR).mean())

    def gain_over(self, other: "NoiseScore") -> tuple[float, float]:
        """Return the gain in dB, and its standard error.

        The gain in total noise can hang on one sample, and the mean of the samples' own gains can
        miss a rare disaster, so this blends them.
        """
        own, others = (score.noise.mean(axis=(1, 2)) + _FLOOR for score in (self, other))
        each = 10 * np.log10(others / own)
        total = 10 * np.log10(others.mean() / own.mean())
        return float(0.75 * each.mean() + 0.25 * total), float(each.std() / math.sqrt(each.size))


@dataclass(frozen=True)
class _Part:
    output: str
    slice: Slice
    is_probability: bool
    has_gaps: bool  # values that no decision reads are 0

    def energies(self, reference: Outputs, candidate: Outputs) -> tuple[float, float]:
        both = aligned(reference[self.output], candidate[self.output])
        expected, actual = (self.slice.of(output).ravel() for output in both)
        if not expected.size:
            return 0, 0
        error = actual - expected
        if self.is_probability:
            live = np.flatnonzero(np.maximum(expected, actual) > _CERTAIN)
            decisive = log_odds(actual[live], _CERTAIN) - log_odds(expected[live], _CERTAIN)
        else:
            read = expected[expected != 0] if self.has_gaps and expected.any() else expected
            rank = int(read.size * (1 - _DECISIVE_SHARE))
            decisive = error[expected >= np.partition(read, rank)[rank]]
        return float(np.square(error).sum()), float(np.square(decisive).sum())


def _all_wrong(output: Array) -> Array:
    """Return a result whose error is as large as the signal."""
    return np.full(output.shape, np.nan if holds_labels(output) else 0.0)


class RelativeNoise(Metric[Array, NoiseScore]):
    """Each slice's noise over its signal, both defined by the float outputs in `references`.

    With `felt`, only the values that it leaves count, in the references too.
    """

    def __init__(
        self,
        references: Sequence[Outputs],
        selections: Sequence[Sequence[str]] = (),
        felt: Felt | None = None,
    ) -> None:
        self._selections, self._felt = selections, felt
        self._parts: list[_Part] = []
        for name in judged_outputs(references[0]):
            error = OutputError(name)
            for reference in references:
                error.add(reference[name], reference[name])
            for part in error.slices():
                seen = (part.of(np.atleast_1d(reference[name])) for reference in references)
                in_unit = all(map(are_shares, seen)) and not holds_labels(references[0][name])
                self._parts.append(_Part(name, part, in_unit, has_gaps=felt is not None))
        signals = [
            self._energies(outputs, {p.output: _all_wrong(outputs[p.output]) for p in self._parts})
            for outputs in references
        ]
        signal = np.mean(signals, axis=0)
        self._signal = np.where(signal > 0, signal, 1)

    def compare(self, item: Item, expected: Outputs, actual: Outputs) -> Array:
        return self.noise(
            *(self._felt(item, expected, actual) if self._felt else (expected, actual))
        )

    def summarize(self, rows: Iterable[Array]) -> NoiseScore:
        return NoiseScore(np.array(list(rows)))

    def noise(self, reference: Outputs, candidate: Outputs) -> Array:
        """Return one sample's row of a `NoiseScore`."""
        worst = 1 / _FLOOR
        relative = self._energies(*paired(reference, candidate, self._selections)) / self._signal
        return np.asarray(np.minimum(np.nan_to_num(relative, nan=worst), worst))

    def _energies(self, reference: Outputs, candidate: Outputs) -> Array:
        return np.array([part.energies(reference, candidate) for part in self._parts], np.float64)


def felt_noise(
    samples: Sequence[Sample],
    references: Sequence[Outputs],
    selections: Sequence[Sequence[str]],
    felt: Felt,
) -> tuple[RelativeNoise, list[Outputs]] | None:
    """Make the measure of what a task feels, and return it with the references that it reads.

    It is None if the task feels all values, or none of some output.
    """
    read, differs = [], False
    for sample, reference in zip(samples, references, strict=True):
        ((item, outputs),) = sample.as_whole().by_item(sample.feed(), reference)
        read.append(felt(item, outputs, outputs)[0])
        differs |= any(read[-1][name] is not output for name, output in outputs.items())
    if differs and all(any(r[name].any() for r in read) for name in judged_outputs(read[0])):
        return RelativeNoise(read, selections, felt), read
    return None
