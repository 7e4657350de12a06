"""Each operator's .tflite form against onnxruntime: in float, and under integer_only."""

import numpy as np
import pytest

from compilers import compiled, needs_litert
from graphs import build, normal, run, sqnr, weight
from litert import float_arithmetic, run_tflite, tflite_operators
from projects import random_feed
from quantline import QuantlineError

pytestmark = needs_litert
MAP = "1, 8, 10, 12"
CONSTANTS = {
    "w": weight(8, 8, 1, 1),
    "w3": weight(6, 8, 3, 3),
    "b": normal(6),
    "depthwise": weight(16, 1, 3, 3),
    "grouped": weight(6, 4, 3, 3),
    "line": weight(6, 8, 5),
    "up": weight(8, 6, 4, 4),
    "up_by_group": weight(8, 3, 3, 3),
    "matrix": weight(12, 7),
    "left": weight(5, 10),
    "dense": weight(5, 960),
    "by_channel": normal(8, 1, 1),
    "gains": 1 + normal(12, scale=0.1),
    "slopes": normal(8, 1, 1, scale=0.3),
    "low": -0.5,
    "high": 1.5,
    "rows": np.int64([1, 8, 120]),
    "groups": np.int64([1, 2, 4, 10, 12]),
    "whole": np.int64([1, 8, 10, 12]),
    "uneven": np.int64([3, 5]),
    "one": np.int64([1]),
    "nine": np.int64([9]),
    "two": np.int64([2]),
    "back": np.int64([-1]),
    "far": np.int64([-99]),
    "picks": np.int64([7, 0, 3, 1, 5, -2]),
    "border": np.int64([0, 0, 1, 2, 0, 0, 2, 1]),
    "twice": np.float32([1, 1, 2, 2]),
    "unevenly": np.float32([1, 1, 1.5, 0.75]),
}
# Each reads `c`, a convolution's result, whose channels are then stored last.
BODIES = {
    "SAME padding": "y = Conv<pads = [1, 1, 1, 1]>(c, w3, b)",
    "padding at both ends, with a stride": "y = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(c, w3)",
    "dilation": "y = Conv<dilations = [2, 1], pads = [0, 1, 2, 0]>(c, w3)",
    "depthwise, with a multiplier": 'y = Conv<group = 8, auto_pad = "SAME_LOWER">(c, depthwise)',
    "groups": "y = Conv<group = 2>(c, grouped, b)",
    "1-D": "r = Reshape(c, rows) s = Conv<pads = [2, 2]>(r, line, b) y = Relu(s)",
    "transposed": "y = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(c, up, b)",
    "transposed, in groups": "y = ConvTranspose<group = 2, strides = [2, 2], pads = [1, 0, 0, 1], "
    "output_padding = [1, 1]>(c, up_by_group, b)",
    "MatMul": "y = MatMul(c, matrix)",
    "a weight on the left": "y = MatMul(left, c)",
    "a vector": "y = MatMul(c, gains)",
    "transposed, with no overlap": "y = ConvTranspose<strides = [4, 4]>(c, up, b)",
    "Gemm": "f = Flatten(c) y = Gemm<transB = 1>(f, dense)",
    "attention": "t = Transpose<perm = [0, 1, 3, 2]>(c) y = MatMul(c, t)",
    "MaxPool": "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(c)",
    "AveragePool": "y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1, "
    "pads = [1, 1, 1, 1]>(c)",
    "AveragePool that counts its padding": "y = AveragePool<kernel_shape = [3, 3], "
    "pads = [1, 1, 1, 1], count_include_pad = 1>(c)",
    "squeeze and excite": "p = GlobalAveragePool(c) g = HardSigmoid(p) y = Mul(c, g)",
    "broadcasting": "r = Relu(c) s = Sub(by_channel, r) y = Div(s, gains)",
    "Clip": "y = Clip(c, low, high)",
    "LeakyRelu": "y = LeakyRelu<alpha = 0.2>(c)",
    "PRelu": "y = PRelu(c, slopes)",
    "SiLU": "s = Sigmoid(c) y = Mul(c, s)",
    "Tanh": "y = Tanh(c)",
    "HardSwish": "y = HardSwish(c)",
    "Gelu": "y = Gelu(c)",
    "Selu": "y = Selu(c)",
    "Softmax": "y = Softmax<axis = 2>(c)",
    "Concat with a fixed scale": "s = Sigmoid(c) y = Concat<axis = 1>(c, s)",
    "Split": "p, q = Split<axis = 1>(c, uneven) y = Concat<axis = 1>(q, p)",
    "Slice": "s = Slice(c, one, nine, two, two) y = Slice(s, back, far, one, back)",
    "Gather": "y = Gather<axis = 1>(c, picks)",
    "Pad": "y = Pad(c, border)",
    "Pad by reflection": 'y = Pad<mode = "reflect">(c, border)',
    "Pad with the edge": 'y = Pad<mode = "edge">(c, border)',
    "channel shuffle": "g = Reshape(c, groups) t = Transpose<perm = [0, 2, 1, 3, 4]>(g) "
    "s = Reshape(t, whole) y = Conv(s, w)",
    "DepthToSpace": 'y = DepthToSpace<blocksize = 2, mode = "CRD">(c)',
    "SpaceToDepth": "y = SpaceToDepth<blocksize = 2>(c)",
    "nearest": 'y = Resize<mode = "nearest">(c, , twice)',
    "nearest, unevenly": 'y = Resize<mode = "nearest", nearest_mode = "ceil">(c, , unevenly)',
    "linear": 'y = Resize<mode = "linear">(c, , twice)',
    "cubic": 'y = Resize<mode = "cubic">(c, , unevenly)',
    "ReduceSum": "y = ReduceSum<keepdims = 0>(c, two)",
    "ReduceMax": "y = ReduceMax(c, one)",
    "LayerNorm": "y = LayerNormalization(c, gains, gains)",
}
ONLY_IN_FLOAT = {
    "TopK": "y, places = TopK<axis = 1>(c, two)",
    "ArgMax": "a = ArgMax<axis = 1, keepdims = 0>(c) y = Cast<to = 1>(a)",
    "Where": "g = Greater(c, low) y = Where(g, c, high)",
    "Erf": "y = Erf(c)",
    "Softplus": "y = Softplus(c)",
    "a reshaped tensor that is read again": "s = Sigmoid(c) m = Mul(c, s) f = Flatten(m) "
    "p = Softmax(f) r = Reshape(p, whole) y = Add(r, m)",
    "Pad with a value": "y = Pad(c, border, high)",
}


def model_of(body):
    text = f"(float[{MAP}] x) => (float[?] y) {{ c = Conv(x, w) {body} }}"
    used = {name: value for name, value in CONSTANTS.items() if name in _words(text)}
    model = build(text, opset=20, ir_version=9, **used)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def _words(text):
    return text.translate(str.maketrans("(),", "   ")).split()


@pytest.fixture(autouse=True)
def no_trial_run(monkeypatch):
    """These tests run each file themselves, which spares the build's two processes."""
    monkeypatch.setattr("quantline.workflow.trial_run.TrialRun.run", lambda *_: None)


@pytest.mark.parametrize("kind", BODIES | ONLY_IN_FLOAT)
def test_a_float_file_computes_what_onnxruntime_does(tmp_path, kind):
    model = model_of((BODIES | ONLY_IN_FLOAT)[kind])
    path, feed = compiled(tmp_path, model, "tflite").path / "model.tflite", random_feed(model, 0)
    (expected,) = run(model, feed)
    for xnnpack in (True, False):
        (actual,) = run_tflite(path, feed, xnnpack)
        assert actual.shape == expected.shape
        assert sqnr(expected, actual) > (65 if kind == "Erf" else 100)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("kind", BODIES)
def test_an_integer_file_is_as_accurate_as_its_onnx_model(project, kind, dtype):
    job = project(model_of(BODIES[kind]), count=12, target="tflite", integer_only=True)
    job.configure(activation_dtype=dtype)
    job.convert(until="quantize")
    path = compiled(job.folder, job.quantized, "tflite").path / "model.tflite"
    assert float_arithmetic(path) == []
    feeds = [job.feed(seed) for seed in range(1000, 1008)]
    expected, in_onnx = job.outputs()
    assert sqnr(expected, in_onnx) > 18
    for xnnpack in (True, False):
        actual = np.stack([run_tflite(path, feed, xnnpack)[0] for feed in feeds])
        assert sqnr(expected, actual) > min(40, sqnr(expected, in_onnx) - 3)


@pytest.mark.parametrize(
    ("kind", "count"),
    [("Gemm", 1), ("1-D", 2), ("squeeze and excite", 2), ("Split", 2), ("channel shuffle", 3)],
)
def test_only_the_ports_and_a_shuffle_need_a_transpose(tmp_path, kind, count):
    path = compiled(tmp_path, model_of(BODIES[kind]), "tflite").path / "model.tflite"
    assert tflite_operators(path)["TRANSPOSE"] == count


@pytest.mark.parametrize("seed", range(12))
def test_any_reshapes_and_transposes_keep_every_value_in_its_place(tmp_path, seed):
    random, factors = np.random.default_rng(seed), [2, 2, 2, 2, 2, 2, 3, 5, 1, 1]
    steps, constants, name = [], {"w": CONSTANTS["w"]}, "c"
    for step in range(3):
        rank = random.integers(2, 6)
        parts = np.array_split(random.permutation(factors), rank)
        constants[f"s{step}"] = np.int64([part.prod() for part in parts])
        order = random.permutation(rank).tolist()
        steps += [
            f"r{step} = Reshape({name}, s{step}) t{step} = Transpose<perm = {order}>(r{step})"
        ]
        name = f"t{step}"
    text = (
        f"(float[{MAP}] x) => (float[?] y) {{ c = Conv(x, w) {' '.join(steps)} y = Abs({name}) }}"
    )
    model = build(text, **constants)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    feed = random_feed(model, 0)
    (actual,) = run_tflite(compiled(tmp_path, model, "tflite").path / "model.tflite", feed)
    np.testing.assert_allclose(actual, run(model, feed)[0], atol=1e-5)


def test_a_matmul_keeps_its_bias_in_integers_at_a_late_opset(project):
    text = "(float[2, 5, 12] x) => (float[2, 5, 7] y) { p = MatMul(x, w) y = Add(p, b) }"
    job = project(build(text, 21, 10, w=weight(12, 7), b=normal(7)))
    job.configure(target="tflite", integer_only=True)
    assert job.convert().verdict == "good"
    assert float_arithmetic(job.output / "compiled" / "model.tflite") == []


def test_an_operator_with_no_form_is_named_with_the_place_to_cut(tmp_path):
    with pytest.raises(QuantlineError, match=r'node y \(Hardmax\).*output_nodes: \["c"\]'):
        compiled(tmp_path, model_of("y = Hardmax(c)"), "tflite")
    assert not (tmp_path / "out").exists()
