"""The interval of an SQNR, against simulated samples."""

import numpy as np

from quantline.metrics.signal import Energy, sqnr_interval


def test_the_interval_covers_the_true_sqnr_about_as_often_as_it_says():
    random, covered = np.random.default_rng(0), 0
    truth = -10 * np.log10(0.01 * np.exp(0.5**2 / 2))
    for _ in range(400):
        low, high = sqnr_interval([Energy(1, 1, 0.01 * n) for n in random.lognormal(0, 0.5, 12)])
        covered += low <= truth <= high
    assert 0.9 < covered / 400 < 0.995
    assert sqnr_interval([Energy(1, 1, 0)] * 5) is None
