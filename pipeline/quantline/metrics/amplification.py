"""Estimates how many decisions a model loses, from too few samples to count them.

A decision changes where the error exceeds its margin. While few change, their number is in
proportion to the error. So the error is added to the float outputs 2, 4, 8 and 16 times over, and
in both directions, until enough decisions change to count; the count is then scaled back.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from quantline.metrics.figures import Score
from quantline.metrics.output_kinds import are_shares, softmax
from quantline.signature import Array, Outputs

GAINS = (1, -1, 2, -2, 4, -4, 8, -8, 16, -16)
_PRECISE_ENOUGH = 0.25  # a count's relative standard error; 16 independent changes give it
_SATURATED = 0.12  # of the decisions; beyond it, changes no longer grow with the error
_CERTAIN = 0.01  # nearer to 0 or 1, an output's own rounding would be a large error in log-odds
_DROP_GAINS = 4  # up to ±2: changes for the better and the worse cancel, so a drop is not linear


class Estimate(NamedTuple):
    value: float
    error: float  # the standard one


class Amplifier:
    """Gives the outputs that a model would have with `gain` times the error.

    Probabilities change in log-odds. With `mixed`, every value in 0–1 is taken for one.
    """

    def __init__(
        self, expected: Outputs, actual: Outputs, names: Iterable[str], mixed: bool = False
    ) -> None:
        self._expected, self._actual = expected, actual
        floats = [name for name in names if expected[name].dtype.kind == "f"]
        self.is_possible = bool(floats) and all(
            expected[name].shape == actual[name].shape for name in floats
        )
        self._errors: dict[str, tuple[Array, Array, Array, Array]] = {}
        for name in floats if self.is_possible else ():
            old, new = (np.asarray(o[name], np.float32).ravel() for o in (expected, actual))
            with np.errstate(invalid="ignore"):
                error = np.where(old == new, 0, new - old)
            shares = np.zeros(0, int)
            if mixed or (are_shares(old) and are_shares(new)):
                low, high = np.minimum(old, new), np.maximum(old, new)
                in_unit = (low >= 0) & (high <= 1)
                error[in_unit] = 0
                shares = np.flatnonzero(in_unit & (high > _CERTAIN) & (low < 1 - _CERTAIN))
            shift = log_odds(new[shares], _CERTAIN) - log_odds(old[shares], _CERTAIN)
            self._errors[name] = error, shares, log_odds(old[shares], 1e-6), shift

    def __call__(self, gain: int) -> Outputs:
        outputs = dict(self._actual)
        for name, (error, shares, start, shift) in self._errors.items() if gain != 1 else ():
            values = self._expected[name].ravel() + gain * error
            values[shares] = sigmoid(start + gain * shift)
            outputs[name] = values.reshape(outputs[name].shape)
        return outputs


class LogitAmplifier(Amplifier):
    """Amplifies the probabilities that the output `logits` stands for, and not its own values.

    The logits of a box that holds nothing have large errors, yet never come near the threshold.
    `axis` is that of the softmax, or None for a sigmoid.
    """

    def __init__(
        self,
        expected: Outputs,
        actual: Outputs,
        names: Iterable[str],
        logits: str,
        axis: int | None,
    ) -> None:
        def activated(outputs: Outputs) -> Outputs:
            scores = outputs[logits]
            if axis is None:
                return outputs | {logits: sigmoid(scores)}
            return outputs | {logits: softmax(scores.swapaxes(axis, -1)).swapaxes(axis, -1)}

        super().__init__(activated(expected), activated(actual), names)
        self._logits, self._axis = logits, axis

    def __call__(self, gain: int) -> Outputs:
        outputs = super().__call__(gain)
        shares = outputs[self._logits].astype(np.float64)
        logits = log_odds(shares, 1e-12) if self._axis is None else np.log(shares + 1e-30)
        return outputs | {self._logits: logits}


def log_odds(probabilities: Array, certain: float) -> Array:
    clipped = np.clip(probabilities, certain, 1 - certain)
    return np.asarray(np.log(clipped / (1 - clipped)))


def sigmoid(logits: Array) -> Array:
    return np.asarray((1 + np.tanh(logits / 2)) / 2)


def estimate_share_lost(
    tallies: Sequence[Sequence[Sequence[Score]]], names: Collection[str]
) -> Estimate | None:
    """Estimate the highest share that the named scores lose. None if nothing was counted."""
    found = filter(None, (_share_lost(*_table(tallies, name)) for name in names))
    return max(found, key=sum, default=None)


def _share_lost(losses: Array, wholes: Array) -> Estimate | None:
    losses = np.abs(losses)
    if not wholes[:, 0].any():
        return None
    counted = _ratio(losses[:, 0], wholes[:, 0])
    if losses.shape[1] == 1:  # one more change than was seen would be no surprise
        return Estimate(counted.value, max(counted.error, 1 / wholes.sum()))
    hazards = gains = 0.0
    for first in range(0, len(GAINS), 2):
        pair = slice(first, first + 2)
        share, error = _ratio(losses[:, pair].sum(axis=1), wholes[:, pair].sum(axis=1))
        # A decision can change only once, so it is −ln(1 − share) that grows with the error.
        hazards, gains = hazards - math.log(max(1 - share, 1e-3)), gains + GAINS[first]
        if share >= _SATURATED or (share and error <= _PRECISE_ENOUGH * share):
            break
    value = -math.expm1(-hazards / gains)
    smooth = Estimate(value, value * error / share if share else value)
    # The error may lean one way, or be large just where margins are; then the count is right.
    return counted if counted.value - counted.error > smooth.value else smooth


def estimate_drop(tallies: Sequence[Sequence[Sequence[Score]]], name: str) -> Estimate | None:
    """Estimate the mean loss of a score that may also gain, such as accuracy on labels."""
    losses, wholes = (part[:, :_DROP_GAINS] for part in _table(tallies, name))
    if not wholes[:, 0].any():
        return None
    gains = np.abs(GAINS[: losses.shape[1]])
    each = [_ratio(losses[:, n], wholes[:, n]) for n in range(len(gains))]
    values, errors = np.array(each).T
    return Estimate(max(values[0], values.sum() / gains.sum(), 0), math.hypot(*errors / gains) / 2)


def _table(tallies: Sequence[Sequence[Sequence[Score]]], name: str) -> tuple[Array, Array]:
    """Return the losses and what they are shares of, as [items, gains]."""
    count = min(map(len, tallies))
    table = np.zeros((2, len(tallies), count))
    for item, tally in enumerate(tallies):
        for gain, scores in enumerate(tally[:count]):
            for score in (score for score in scores if score.name == name):
                table[:, item, gain] += score.loss, score.whole
    return table[0], table[1]


def _ratio(losses: Array, wholes: Array) -> Estimate:
    """Return Σ losses / Σ wholes. The error takes the items, not their parts, for independent."""
    whole = float(wholes.sum()) or 1
    share = float(losses.sum()) / whole
    return Estimate(share, float(np.linalg.norm(losses - share * wholes)) / whole)
