"""Finding the least that is enough, in few trials."""

from bisect import bisect_left
from collections.abc import Callable, Sequence


def first_that(numbers: Sequence[int], holds: Callable[[int], bool]) -> int:
    """The first number for which it holds, given that it holds from there on; else the last."""
    return numbers[bisect_left(numbers, True, hi=len(numbers) - 1, key=holds)]


def quarters(count: int) -> list[int]:
    return sorted({-(-count * quarter // 4) for quarter in range(1, 5)})
