"""Bisection over a test that is noisy."""

import pytest

from quantline.search.bisection import first_that_lasts


@pytest.mark.parametrize(
    ("passes", "following", "expected"),
    [
        ("....+++++", 2, 4),
        ("....+.+++", 0, 4),
        ("....+.+++", 1, 6),
        ("....++.+.++++", 3, 9),
        (".........", 3, 8),
        ("+", 3, 0),
    ],
)
def test_a_pass_counts_only_if_the_next_ones_pass_too(passes, following, expected):
    assert first_that_lasts(len(passes), lambda n: passes[n] == "+", following) == expected
