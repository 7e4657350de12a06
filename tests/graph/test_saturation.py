"""The part of a tensor's range that its readers can tell apart."""

import numpy as np
import onnx_ir as ir
import pytest

from graphs import build, run
from quantline.graph.saturation import visible_range


@pytest.mark.parametrize(
    ("body", "is_bounded"),
    [
        ("y = Sigmoid(x)", True),
        ("y = HardSwish(x)", True),
        ("y = Gelu(x)", True),
        ("y = HardSigmoid(x)", True),
        ("s = Sigmoid(x) y = Mul(x, s)", True),
        ("m = Mul(x, k) s = Sigmoid(m) y = Mul(s, x)", True),
        ("s = Sigmoid(x) y = Add(x, s)", False),
        ("s = Sigmoid(x) m = Mul(x, s) y = Add(m, x)", False),
    ],
)
def test_ranges_drop_only_what_readers_cannot_see(body, is_bounded):
    model = build(f"(float[999] x) => (float[999] y) {{ {body} }}", 20, ir_version=9, k=1.702)
    low, high = visible_range(ir.from_proto(model).graph.inputs[0])
    x = np.linspace(-50, 50, 999, dtype=np.float32)
    clipped = np.clip(x, np.float32(low), np.float32(high))
    np.testing.assert_allclose(run(model, {"x": clipped}), run(model, {"x": x}), atol=0.003)
    assert np.isfinite(low) == is_bounded
