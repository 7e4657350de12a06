"""A budget is met by the plans' pooled estimates, and not by one plan's luck."""

import numpy as np

from quantline.search.bisection import first_that
from quantline.search.pooling import first_within_budget


def test_pooling_lands_nearer_to_the_true_plan_than_bisection():
    sqnr, random, misses = np.linspace(20, 26, 49), np.random.default_rng(0), []
    for _ in range(300):
        headroom = sqnr - 23 + random.normal(0, 0.8, sqnr.size)  # plan 24 is just enough
        plain = first_that(range(sqnr.size), lambda n, headroom=headroom: headroom[n] >= 0)
        misses.append([plain - 24, first_within_budget(sqnr.size, headroom.item, sqnr.item) - 24])
    plain, pooled = np.sqrt(np.mean(np.square(misses), axis=0))
    assert pooled < 0.8 * plain


def test_plans_that_are_far_apart_are_each_judged_alone():
    sqnr, headroom = np.arange(8) * 5.0, np.array([-9, -5, -1, 0.1, 3, 9, 12, 20])
    assert first_within_budget(8, headroom.item, sqnr.item) == 3


def test_a_plan_that_clearly_misses_is_not_saved_by_its_sqnr():
    sqnr, headroom = np.linspace(20, 21, 16), np.where(np.arange(16) < 6, -3.0, 15.0)
    assert first_within_budget(16, headroom.item, sqnr.item) == 6
