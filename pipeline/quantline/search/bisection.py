"""Bisection, to find the smallest change that is enough in few trials."""

from bisect import bisect_left
from collections.abc import Callable, Sequence


def first_that(numbers: Sequence[int], holds: Callable[[int], bool]) -> int:
    """Return the first number from which on the test holds; else the last."""
    return numbers[bisect_left(numbers, True, hi=len(numbers) - 1, key=holds)]


def first_that_lasts(count: int, holds: Callable[[int], bool], following: int) -> int:
    """The same for range(count) and a noisy test: a pass is luck if one of the next few fails."""
    start = 0
    while True:
        found = first_that(range(start, count), holds)
        later = range(found + 1, min(found + 1 + following, count - 1))
        if (failed := next((number for number in later if not holds(number)), None)) is None:
            return found
        start = failed + 1


def quarters(count: int) -> list[int]:
    return sorted({-(-count * quarter // 4) for quarter in range(1, 5)})
