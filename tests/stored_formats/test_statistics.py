"""Statistics that format version 1 saved. Never rewrite the file to pass."""

from pathlib import Path

import numpy as np

from quantline.calibrate.storage import load_statistics

SAVED = Path(__file__).parents[1] / "data" / "stored" / "v1_statistics" / "model_statistics.npz"
SAMPLES = (np.arange(48).reshape(2, 3, 2, 4) - 15) / 4  # the two that `x` was measured on


def test_saved_statistics_open_whole():
    statistics = load_statistics(SAVED)
    assert list(statistics) == ["x", "masked"]
    x, masked = statistics.values()
    assert (x.low, x.high, x.samples, x.not_finite) == (-3.75, 8, 2, False)
    assert (x.low_total, x.high_total) == (-3.75 + 2.25, 2 + 8)
    assert x.channels.keys() == {1, -1}
    for axis, others in ((1, (0, 2, 3)), (-1, (0, 1, 2))):
        channels = x.channels[axis]
        np.testing.assert_allclose(
            [channels.low, channels.high, channels.mean, channels.variance],
            [reduce(SAMPLES, others) for reduce in (np.min, np.max, np.mean, np.var)],
        )
    lows, highs, counts = x.bins()
    np.testing.assert_allclose(
        np.repeat((lows + highs) / 2, counts.astype(int)), SAMPLES.ravel(), atol=0.05
    )
    assert (masked.low, masked.high, masked.not_finite, masked.channels) == (0.5, 2, True, {})
