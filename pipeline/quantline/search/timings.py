"""Times the search's candidates, and decides when a timing is clear enough to act on."""

import math
import statistics
from collections.abc import Callable

import numpy as np

from quantline.memo import Memo
from quantline.metrics.evaluator import Candidate, Evaluator
from quantline.quantize.plan import Choices
from quantline.search import thresholds
from quantline.signature import Array, Feed


class Timings:
    """`original` is the user's own model, which speed-ups refer to; `cleaned` is the float one."""

    def __init__(
        self,
        evaluator: Evaluator,
        memo: Memo,
        feed: Feed,
        candidate: Callable[[Choices], Candidate],
        cleaned: Candidate,
        original: Candidate,
    ) -> None:
        self._evaluator, self._memo, self._feed = evaluator, memo, feed
        self._candidate, self._cleaned, self._original = candidate, cleaned, original
        self._speedups: dict[str, list[float]] = {}

    def is_faster(self, choices: Choices, baseline: Choices) -> tuple[bool, str]:
        """Tell whether the choices save more time than timings vary by, and give the reason."""
        slowdown = self.slowdown(choices, baseline)
        return slowdown * thresholds.TIMING_NOISE <= 1, f"{slowdown:.2f} of the time"

    def is_clearly_slower(self, choices: Choices, baseline: Choices | None) -> tuple[bool, str]:
        """Tell whether timings leave no doubt of it. Otherwise the estimates decide."""
        found = [self.slowdown(choices, baseline)]
        while found[-1] > thresholds.CLEAR_SLOWDOWN and len(found) < thresholds.MOST_TIMINGS:
            found.append(self.slowdown(choices, baseline, len(found)))
        return min(found) > thresholds.CLEAR_SLOWDOWN, f"{min(found):.2f} of the time"

    def slowdown(self, choices: Choices, baseline: Choices | None, attempt: int = 0) -> float:
        """Return the choices' latency over the baseline's, or over the cleaned float model's."""
        other = self._candidate(baseline) if baseline else self._cleaned
        return self._time_over(choices, other, attempt)

    def speedup(self, choices: Choices) -> float:
        """Return how many times as fast as the user's own model the choices are."""
        return statistics.median(self._speedups.get(choices.key) or self._time_again(choices))

    def has_speedup(self, choices: Choices, wanted: float) -> bool:
        """Tell whether they are so fast. A close call is timed again, as one timing may be luck."""
        while abs(math.log(self.speedup(choices) / wanted)) < thresholds.CLOSE_TIMING:
            if len(self._speedups[choices.key]) >= thresholds.MOST_TIMINGS:
                break
            self._time_again(choices)
        return self.speedup(choices) >= wanted

    def _time_again(self, choices: Choices) -> list[float]:
        found = self._speedups.setdefault(choices.key, [])
        found.append(1 / self._time_over(choices, self._original, len(found)))
        return found

    def _time_over(self, choices: Choices, other: Candidate, attempt: int) -> float:
        own = self._candidate(choices)

        def measure() -> Array:
            return np.array(1 / self._evaluator.timing(own, other, self._feed).speedup)

        key = "time", own.runtime is None, choices.key, other.key or other is self._cleaned, attempt
        return float(self._memo.array(key, measure))
