import numpy as np
import pytest

from graphs import normal, sqnr
from quantline.metrics.signal import Energy, verdict_for
from quantline.metrics.slices import OutputError


def error_of(reference, candidate):
    error = OutputError("y")
    for pair in zip(reference, candidate, strict=True):
        error.add(*pair)
    return error


def test_cosine_and_sqnr_by_hand():
    energy = Energy.between(np.array([3.0, 4]), np.array([3, 4.5]))
    assert energy.sqnr_db == pytest.approx(20)
    assert energy.cosine == pytest.approx(27 / 5 / 29.25**0.5)


@pytest.mark.parametrize(
    ("decibels", "verdict"), [(20, "good"), (19.9, "degraded"), (10, "degraded"), (9.9, "broken")]
)
def test_verdict_thresholds(decibels, verdict):
    assert verdict_for(decibels) == verdict


@pytest.mark.parametrize(
    ("axes", "label"), [((0, 1, 2, 3), "y[:, 4:7]"), ((0, 1, 3, 2), "y[:, :, 4:7]")]
)
def test_dead_scores_show_beside_large_boxes(axes, label):
    reference = np.random.default_rng(0).uniform(size=(5, 1, 7, 100))
    reference[:, :, :4] *= 640
    candidate = reference.copy()
    candidate[:, :, 4:] = 0
    error = error_of(reference.transpose(axes), candidate.transpose(axes))
    assert error.total.cosine > 0.9999
    assert (error.worst().label, error.worst().energy.sqnr_db) == (label, pytest.approx(0))


def test_rare_classes_and_a_dead_unit_are_no_slices():
    probabilities = np.tile([0.9, 0.1, 1e-6, 1e-7], (3, 1, 1))
    features = normal(6, 1, 100)
    features[..., 7] *= 1e-4
    for reference in (probabilities, features):
        candidate = np.round(reference, 2)
        worst = error_of(reference, candidate).worst()
        assert (worst.label, worst.energy.sqnr_db) == (
            "y",
            pytest.approx(sqnr(reference, candidate)),
        )


def test_missing_rows_count_as_error():
    error = error_of([np.ones((4, 2)), np.ones((0, 2))], [np.ones((3, 2)), np.ones((0, 2))])
    assert error.worst().energy.sqnr_db == pytest.approx(10 * np.log10(4))


def test_only_a_new_infinity_is_an_error():
    masked = np.array([1, -np.inf])
    assert verdict_for(Energy.between(masked, masked).sqnr_db) == "good"
    assert verdict_for(Energy.between(np.ones(2), masked).sqnr_db) == "broken"
