"""Bisection, to find the smallest change that is enough in few trials."""

from bisect import bisect_left
from collections.abc import Callable, Sequence


def first_that(numbers: Sequence[int], holds: Callable[[int], bool]) -> int:
    """Return the first number from which on the test holds; else the last."""
    return numbers[bisect_left(numbers, True, hi=len(numbers) - 1, key=holds)]


def quarters(count: int) -> list[int]:
    return sorted({-(-count * quarter // 4) for quarter in range(1, 5)})
