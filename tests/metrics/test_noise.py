"""The noise measure that guides the search."""

import numpy as np
import pytest

from graphs import normal
from quantline.metrics.noise import NoiseScore, RelativeNoise

RANDOM = np.random.default_rng(0)


def score(references, distort):
    objective = RelativeNoise([{"y": y} for y in references])
    return NoiseScore(np.array([objective.noise({"y": y}, {"y": distort(y)}) for y in references]))


def test_the_measure_sees_small_values_die_beside_large_ones():
    sizes = np.array([640] * 4 + [1] * 3)[:, None]
    references = RANDOM.uniform(size=(4, 1, 7, 200)) * sizes
    dead_scores, rough_boxes = (
        score(references, distort)
        for distort in (lambda y: y * (sizes > 1), lambda y: y + 3 * (sizes > 1))
    )
    assert dead_scores.sqnr_db == pytest.approx(0)
    assert rough_boxes.gain_over(dead_scores)[0] > 30


def test_the_measure_favours_the_values_that_decide():
    logits = normal(4, 1, 1000)
    on_top = score(logits, lambda y: y + (y == y.max()))
    elsewhere = score(logits, lambda y: y + (y == np.sort(y)[0, 500]))
    assert on_top.sqnr_db == pytest.approx(elsewhere.sqnr_db)
    assert elsewhere.gain_over(on_top)[0] > 6
