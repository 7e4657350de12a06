"""Bisection, to find the smallest change that is enough in few trials."""

from bisect import bisect_left
from collections.abc import Callable, Sequence


def first_that(numbers: Sequence[int], holds: Callable[[int], bool]) -> int:
    """Return the first number from which on the test holds; else the last."""
    return numbers[bisect_left(numbers, True, hi=len(numbers) - 1, key=holds)]


def first_near(count: int, guess: int, holds: Callable[[int], bool]) -> int:
    """The same among `count` numbers from 0, in fewer tests the nearer it lies to the guess."""
    low, high, step = -1, count - 1, 1  # it fails at `low`, and holds at `high` if anywhere
    while low < guess < high:
        if holds(guess):
            high, guess = guess, guess - step
        else:
            low, guess = guess, guess + step
        step *= 2
    return first_that(range(low + 1, high + 1), holds)


def quarters(count: int) -> list[int]:
    return sorted({-(-count * quarter // 4) for quarter in range(1, 5)})
