"""Finds the first plan that meets a budget on decisions, without trusting one plan's luck.

An estimate of lost decisions varies by about 1 dB from one plan to the next, which can be worth
half the speed. The SQNR hardly varies, and the losses follow it. So the estimates of all similar
plans are pooled to find the SQNR that the budget needs.
"""

from collections.abc import Callable
from statistics import mean

from quantline.search.bisection import first_that
from quantline.search.thresholds import ESTIMATE_NOISE_DB, LEAST_POOLED_PLANS, SIMILAR_PLANS_DB


def first_within_budget(
    count: int, headroom_db: Callable[[int], float], sqnr_db: Callable[[int], float]
) -> int:
    """Return the number of that plan, among `count` that are ever more accurate; else the last."""
    seen: dict[int, float] = {}
    found = first_that(range(count), lambda n: seen.setdefault(n, headroom_db(n)) >= 0)
    needed = [
        sqnr_db(n) - spare
        for n, spare in seen.items()
        if abs(sqnr_db(n) - sqnr_db(found)) <= SIMILAR_PLANS_DB
    ]
    if len(needed) < LEAST_POOLED_PLANS:
        return found
    # A plan that misses by more than luck has a fault of its own, such as a rare overflow.
    return first_that(
        range(count), lambda n: sqnr_db(n) >= mean(needed) and headroom_db(n) > -ESTIMATE_NOISE_DB
    )
