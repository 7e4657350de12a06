"""Streaming statistics, and the range that each method finds in them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphs import normal
from quantline.calibrate.methods import METHODS, choose_range
from quantline.calibrate.methods.base import RangeOptions
from quantline.calibrate.statistics import merge, summarize
from quantline.calibrate.storage import load_statistics, save_statistics
from quantline.quantize.grid import dequantize, quantize, tensor_plan
from quantline.targets.schema import Activations

HEAVY = np.random.default_rng(0).standard_t(5, (20, 20_000)).astype(np.float32)


def observe(samples, axes=()):
    return merge([summarize(sample, axes) for sample in samples])


def range_of(method, samples, **options):
    return choose_range(method, observe(samples), RangeOptions(**options))


def true_error(values, low, high):
    step = (high - low) / 255
    return np.mean((np.clip(np.rint(values / step) * step, low, high) - values) ** 2)


def test_minmax_and_average_by_hand():
    samples = [np.float32([-1, 2]), np.float32([-3, 8])]
    assert range_of("minmax", samples) == (-3, 8)
    assert range_of("average", samples) == (-2, 5)


@pytest.mark.parametrize("share", [0.9, 0.99, 0.9999, 1.0])
def test_percentile_matches_numpy(share):
    expected = np.quantile(HEAVY, [1 - share, share])
    np.testing.assert_allclose(range_of("percentile", HEAVY, percentile=share), expected, rtol=0.01)


@pytest.mark.parametrize("floor", [-np.inf, 0])
@pytest.mark.parametrize("size", [8, 20_000])
def test_mse_nears_a_brute_force_search_on_unseen_data(size, floor):
    """Few values call for more than their own range, and many for less."""
    unseen = np.maximum(normal(200_000, seed=99), floor)
    best = min(true_error(unseen, max(-end, floor), end) for end in np.linspace(2, 6, 21))
    sets = [np.maximum(normal(30, size, seed=seed), np.float32(floor)) for seed in range(5)]
    mse, minmax = (
        np.mean([true_error(unseen, *range_of(method, samples)) for samples in sets])
        for method in ("mse", "minmax")
    )
    assert mse < minmax
    assert mse < (1.1 if size > 8 else 4) * best


def test_kl_drops_a_lone_outlier_and_keeps_a_flat_distribution():
    bell = normal(10, 50_000)
    bell[0, 0] = 60
    assert 3.5 < range_of("kl", bell)[1] < 12
    flat = np.random.default_rng(0).uniform(0, 5, (10, 50_000)).astype(np.float32)
    assert range_of("kl", flat)[1] == pytest.approx(5, rel=0.02)


@pytest.mark.parametrize("method", METHODS)
def test_sample_order_and_storage_change_nothing(method, tmp_path):
    samples = [normal(4, size, scale=size / 100) for size in (10, 70_000, 300, 0, 5_000)]
    save_statistics({"t": observe(samples[::-1], axes=[0])}, tmp_path / "s.npz")
    stored = load_statistics(tmp_path / "s.npz")["t"]
    assert choose_range(method, stored, RangeOptions()) == range_of(method, samples)
    joined = np.concatenate(samples, axis=1)
    np.testing.assert_allclose(stored.channels[0].mean, joined.mean(axis=1), rtol=1e-4)
    np.testing.assert_array_equal(stored.channels[0].high, joined.max(axis=1))


def test_statistics_do_not_grow_with_the_samples():
    assert observe([HEAVY[0]] * 50).histogram.keys.size == summarize(HEAVY[0]).histogram.keys.size


def test_values_that_are_not_finite_are_flagged_and_left_out():
    statistics = summarize(np.float32([[1, np.nan], [-np.inf, -2]]), [0])
    assert (statistics.low, statistics.high, statistics.not_finite) == (-2, 1, True)


@given(
    st.lists(st.floats(-(2.0**100), 2.0**100, width=32), max_size=30),
    st.sampled_from(list(METHODS)),
    st.booleans(),
)
def test_any_tensor_gets_a_usable_scale_that_holds_zero(values, method, symmetric):
    low, high = range_of(method, [np.float32(values)], symmetric=symmetric)
    tensor = tensor_plan(low, high, Activations(dtype="int8", symmetric=symmetric))
    assert 0 < tensor.scale < np.inf
    assert dequantize(quantize(np.zeros(1), tensor), tensor) == 0
