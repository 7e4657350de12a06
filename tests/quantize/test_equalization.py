"""Cross-layer equalization and SmoothQuant keep the float function."""

import numpy as np
import onnx_ir as ir
import pytest

from graphs import batch_norm, build, normal, operators, run, sqnr, stored, weight
from quantline.calibrate.statistics import summarize
from quantline.quantize.equalization.chains import find_chains
from quantline.quantize.equalization.factors import choose_factors
from quantline.quantize.equalization.rewrite import equalize


@pytest.mark.parametrize(
    ("body", "extra_muls"),
    [
        ("c = Conv(x, w, b) r = Relu(c) t = MaxPool<kernel_shape = [2, 2]>(r)", 0),
        ("c = Conv(x, w) r = LeakyRelu(c) t = Add(r, two)", 0),
        ("s = Tanh(x) t = Mul(two, s)", 0),
        ("c = Conv(x, w, b) h = HardSwish(c) t = Add(h, two)", 2),
        ("c = Conv(x, w, b) s = Sigmoid(c) t = Mul(s, c)", 1),
        ("c = Conv(x, w, b) t = Tanh(c)", 1),
        ("c = Conv(x, w, b) t = Add(c, x)", 1),
    ],
)
def test_equalizing_divides_the_tensor_and_keeps_the_outputs(body, extra_muls):
    model = build(
        f"(float[1, 4, 5, 5] x) => (float[1, 4, H, W] y, float[1, 6, H, W] z) {{ {body} "
        "y = Conv<group = 4, pads = [1, 1, 1, 1]>(t, d) z = Conv(t, v) }",
        w=weight(4, 4, 1, 1) * 3,
        b=normal(4),
        d=weight(4, 1, 3, 3),
        v=weight(6, 4, 1, 1),
        two=2.0,
    )
    factors, feed = np.float32([1, 0.1, 0.5, 0.02]), {"x": normal(1, 4, 5, 5)}
    equalized = ir.to_proto(equalize(ir.from_proto(model), {"t": factors}).model)
    assert operators(equalized)["Mul"] - operators(model)["Mul"] == extra_muls
    assert find_chains(ir.from_proto(model))["t"].needs_no_mul == (extra_muls == 0)
    for proto in (model, equalized):
        proto.graph.output.add(name=next(n for n in proto.graph.node if n.name == "z").input[0])
    (*expected, before), (*actual, after) = run(model, feed), run(equalized, feed)
    assert min(map(sqnr, expected, actual)) > 100
    np.testing.assert_allclose(after * factors[:, None, None], before, atol=1e-5)


def test_smoothquant_folds_into_a_layer_norm():
    model = build(
        "(float[2, 3, 4] x) => (float[2, 3, 5] y) "
        "{ t = LayerNormalization(x, gamma, beta) y = MatMul(t, w) }",
        w=weight(4, 5),
        **batch_norm(4),
    )
    smoothed = ir.to_proto(equalize(ir.from_proto(model), {"t": [1, 0.1, 3, 0.5]}).model)
    feed = {"x": normal(2, 3, 4)}
    assert operators(smoothed) == operators(model)
    assert sqnr(run(model, feed), run(smoothed, feed)) > 100


def test_equalizing_through_relu6_keeps_the_float_function():
    gains = np.repeat([8, 0.05], 8).astype(np.float32)  # half the channels saturate
    model = build(
        """(float[1, 4, 16, 16] x) => (float[1, 8, 16, 16] y) {
            first = Conv(x, w1)
            act = Clip(first, low, high)
            y = Conv(act, w2)
        }""",
        w1=weight(16, 4, 1, 1) * gains[:, None, None, None],
        w2=weight(8, 16, 1, 1) * np.geomspace(0.1, 10, 16, dtype=np.float32)[:, None, None],
        low=0.0,
        high=6.0,
    )
    feed, graph = {"x": normal(1, 4, 16, 16)}, ir.from_proto(model)
    seen = np.clip(np.einsum("oi,nihw->nohw", stored(model)["w1"][:, :, 0, 0], feed["x"]), 0, 6)
    found = choose_factors(find_chains(graph)["act"], {"act": summarize(seen, [1])})
    equalized = ir.to_proto(equalize(graph, {"act": found.factors}).model)
    assert sqnr(run(model, feed)[0], run(equalized, feed)[0]) > 100
