"""The statistics of equalized tensors, against running the equalized model."""

import numpy as np
import onnx_ir as ir
import pytest

from graphs import build, normal, run, weight
from quantline.calibrate.statistics import extrapolated, merge, summarize
from quantline.quantize.equalization.rewrite import equalize

MAP = "float[1, 8, 6, 6]"


def tensors(model, names, feed):
    proto = ir.to_proto(model)
    del proto.graph.output[:]
    for name in names:
        proto.graph.output.add(name=name)
    return dict(zip(names, run(proto, feed, optimize=False), strict=True))


@pytest.mark.parametrize(
    "between",
    [
        "r = Relu(c)",
        "r = Clip(c, zero, one)",
        "r = HardSwish(c)",
        "g = Sigmoid(c) r = Mul(c, g)",
        "a = Add(c, one) r = MaxPool<kernel_shape = [1, 1]>(a)",
        "r = Tanh(c)",
    ],
)
def test_each_changed_tensor_follows_from_the_model_as_it_was(between):
    text = f"({MAP} x) => ({MAP} y) {{ c = Conv(x, w) {between} y = Conv(r, w) }}"
    model = ir.from_proto(build(text, w=weight(8, 8, 1, 1), zero=0.0, one=1.0))
    equalized = equalize(model, {"r": np.linspace(0.1, 1, 8).tolist()})
    changed, feed = equalized.changed["r"], {"x": normal(1, 8, 6, 6)}
    before = tensors(model, sorted({one.source for one in changed.values()}), feed)
    for name, after in tensors(equalized.model, list(changed), feed).items():
        np.testing.assert_allclose(changed[name](before[changed[name].source]), after, atol=1e-4)


def test_a_few_samples_stand_for_all_with_the_extremes_of_all():
    samples = [normal(1, 8, 100, seed=seed) * (1 + 9 * (seed == 30)) for seed in range(40)]
    few, everything = (merge([summarize(s, [1]) for s in samples[:n]]) for n in (10, 40))
    found = extrapolated(few, 40, everything.channels[1])
    assert (found.low, found.high, found.samples) == (everything.low, everything.high, 40)
    assert found.histogram.counts.sum() == pytest.approx(40 * 800, abs=16)
