"""Inputs that break other quantizers, on a target where this machine's speed plays no part."""

import numpy as np
import onnx
import pytest

from graphs import build, normal, run, sqnr, stored, weight

MAP = "float[1, 16, 8, 8]"
EFFORTS = pytest.mark.parametrize("effort", ["fast", "default"])
ACCURATE_DB = 25


@pytest.fixture
def converted(project):
    def convert(*arguments, **keys):
        job = project(*arguments, **{"target": "arm"} | keys)
        job.result = job.convert()
        return job

    return convert


def channel_sqnr(job, channels):
    return sqnr(*(output[:, :, channels] for output in job.outputs()))


@EFFORTS
@pytest.mark.parametrize("target", ["arm", "tflite"])
@pytest.mark.parametrize("tail", ["Identity(both)", "Reshape(both, shape)"])
def test_scores_survive_beside_boxes(converted, tail, target, effort):
    model = build(
        f"""({MAP} x) => (float[1, 8, H, W] y) {{
            raw = Conv(x, w) unit = Sigmoid(raw) boxes = Mul(unit, size)
            logits = Conv(x, v) scores = Sigmoid(logits)
            both = Concat<axis = 1>(boxes, scores) y = {tail}
        }}""",
        w=weight(4, 16, 1, 1),
        v=weight(4, 16, 1, 1, seed=1),
        size=640.0,
        shape=np.int64([1, 8, 64, 1]),
    )
    job = converted(model, target=target, effort=effort)
    assert min(channel_sqnr(job, slice(4)), channel_sqnr(job, slice(4, 8))) > ACCURATE_DB


MASKS = {
    "input": "masked = Add(scores, penalty)",
    "where": "hidden = Less(penalty, zero) masked = Where(hidden, lowest, scores)",
    "constant": "masked = Add(scores, causal)",
    "subtracted": "minus = Neg(causal) masked = Sub(scores, minus)",
}


@EFFORTS
@pytest.mark.parametrize("target", ["arm", "qnn"])
@pytest.mark.parametrize(
    ("form", "lowest"), [*((form, -3.4e38) for form in MASKS), ("constant", -1e4)]
)
def test_a_mask_sets_no_range(converted, form, lowest, target, effort):
    model = build(
        f"""(float[1, 12, 32] x, float[1, 1, 12] penalty) => (float[1, 12, 32] y) {{
            query = MatMul(x, w) key = MatMul(x, k) keys = Transpose<perm = [0, 2, 1]>(key)
            scores = MatMul(query, keys) {MASKS[form]} attention = Softmax(masked)
            mixed = MatMul(attention, x) y = MatMul(mixed, v)
        }}""",
        w=weight(32, 32) / 6,
        k=weight(32, 32, seed=1),
        v=weight(32, 32, seed=2),
        causal=np.triu(np.full((12, 12), lowest, np.float32), 1),
        lowest=lowest,
        zero=0.0,
    )

    def feed(seed):
        penalty = np.float32(np.arange(12) > 3 + seed % 8) * np.float32(lowest)
        return {"x": normal(1, 12, 32, seed=seed), "penalty": penalty.reshape(1, 1, 12)}

    job = converted(model, feed, target=target, effort=effort)
    assert job.sqnr() > ACCURATE_DB
    assert job.precisions()["query"] != "float32"


@pytest.mark.parametrize(("effort", "floor_db"), [("fast", 24), ("default", ACCURATE_DB)])
def test_a_loud_channel_in_a_residual_before_a_norm(converted, effort, floor_db):
    """`fast` does not equalize. Rare tokens decide the error, so it takes many samples."""
    model = build(
        """(float[1, 24, 64] x) => (float[1, 24, 64] y) {
            branch = MatMul(x, w) sum = Add(x, branch)
            norm = LayerNormalization(sum, gamma) y = MatMul(norm, v)
        }""",
        w=weight(64, 64) * np.float32([100] + [1] * 63),
        gamma=np.ones(64, np.float32),
        v=weight(64, 64, seed=1) * np.float32([0.01] + [1] * 63)[:, None],
    )
    assert sqnr(*converted(model, effort=effort).outputs(count=200)) > floor_db


@pytest.mark.parametrize("target", ["arm", "tflite", "ryzenai", "tensorrt"])
@pytest.mark.parametrize(
    ("size", "gain"), [(1e-7, 1), (0, 1), (0.25, 0)], ids=["tiny", "zero", "dead input"]
)
def test_degenerate_products_keep_their_bias_and_usable_scales(converted, size, gain, target):
    model = build(
        "(float[4, 16] x) => (float[4, 16] y) { p = MatMul(x, w) s = Add(p, b) y = Gemm(s, v, b) }",
        w=normal(16, 16, scale=size),
        v=weight(16, 16),
        b=5 + normal(16),
    )
    job = converted(model, lambda seed: {"x": gain * normal(4, 16, seed=seed)}, target=target)
    constants = stored(onnx.load(job.quantized))
    scales = np.concatenate([a.ravel() for name, a in constants.items() if "_scale" in name])
    assert np.isfinite(scales).all() and scales.min() > 0
    assert job.sqnr() > ACCURATE_DB


@pytest.mark.parametrize("method", ["kl", "percentile", "mse"])
def test_samples_of_different_sizes_under_a_histogram_method(converted, method):
    model = build(
        "(float[N, 8, H, W] x) => (float[N, 8, H, W] y) { c = Conv(x, w) y = Conv(c, w) }",
        w=weight(8, 8, 1, 1),
    )

    def feed(seed):
        return {"x": normal(1 + seed % 2, 8, 8 + seed % 5, 8 + seed % 7, seed=seed)}

    job = converted(model, feed, calibration_type=method)
    assert job.precisions()["c"] == "int8"
    assert sqnr(run(model, feed(1000))[0], run(job.quantized, feed(1000))[0]) > ACCURATE_DB


@EFFORTS
def test_an_activation_that_is_not_finite_is_left_out_and_named(converted, effort):
    model = build(
        f"({MAP} x) => ({MAP} y) {{ logarithm = Log(x) y = Conv(logarithm, w) }}",
        w=weight(16, 16, 1, 1),
    )

    def feed(seed):
        x = np.exp(normal(1, 16, 8, 8, seed=seed))
        if seed < 1000 and seed % 4 == 0:
            x[0, 0, 0, :2] = 0, -1
        return {"x": x}

    job = converted(model, feed, effort=effort)
    assert any("logarithm" in warning and "NaN" in warning for warning in job.result.warnings)
    assert job.precisions()["y"] != "float32"
    assert job.sqnr() > ACCURATE_DB


@EFFORTS
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_float16_model_with_large_activations(converted, effort):
    model = build(
        "(float16[8, 32] x) => (float16[8, 32] y) { large = MatMul(x, w) y = MatMul(large, v) }",
        w=np.float16(weight(32, 32) * 10_000),
        v=np.float16(weight(32, 32, seed=1) / 100),
    )

    def feed(seed):
        return {"x": np.float16(normal(8, 32, seed=seed))}

    peak = max(np.abs(np.float32(feed(n)["x"]) @ stored(model)["w"]).max() for n in range(36))
    assert 32768 < peak < 65504
    job = converted(model, feed, effort=effort)
    assert job.precisions()["large"] != "float32"
    assert job.sqnr() > ACCURATE_DB


@EFFORTS
def test_a_tensor_that_is_empty_for_some_samples(converted, effort):
    model = build(
        """(float[6, 16] x, float[6] score) => (float[K, 16] y) {
            wanted = Greater(score, limit) rows = Compress<axis = 0>(x, wanted)
            hidden = MatMul(rows, w) y = MatMul(hidden, w)
        }""",
        w=weight(16, 16),
        limit=0.0,
    )

    def feed(seed):
        score = np.full(6, seed % 3 - 0.5, np.float32)
        return {"x": normal(6, 16, seed=seed), "score": score}

    job = converted(model, feed, effort=effort)
    assert job.result.verdict == "good"
    assert run(job.quantized, feed(999))[0].shape == (0, 16)
    assert sqnr(run(model, feed(1000))[0], run(job.quantized, feed(1000))[0]) > ACCURATE_DB


@pytest.mark.parametrize("target", ["arm", "tflite"])
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_a_transposed_convolution_has_a_scale_for_each_output_channel(converted, groups, target):
    sizes = np.geomspace(1, 4, 12 // groups, dtype=np.float32).reshape(1, -1, 1, 1)
    model = build(
        "(float[1, 6, 5, 5] x) => (float[1, 12, 7, 7] y) "
        f"{{ y = ConvTranspose<group = {groups}>(x, w, b) }}",
        w=normal(6, 12 // groups, 3, 3) * sizes,
        b=normal(12),
    )
    job = converted(model, target=target)
    assert stored(onnx.load(job.quantized))["y_weight_scale"].size == 12 // groups
    assert job.sqnr() > ACCURATE_DB


def test_weights_in_a_local_function_are_quantized(converted):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 17, "local" : 1]>
        test (float[4, 64] x) => (float[4, 64] y) { h = local.Dense(x, w) y = local.Dense(h, v) }
        <domain: "local", opset_import: ["" : 17]>
        Dense (a, b) => (c) { p = MatMul(a, b) c = Relu(p) }"""
    )
    for seed, name in enumerate("wv"):
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(weight(64, 64, seed=seed), name)
        )
    job = converted(model)
    assert job.read("report")["sizes"]["ratio"] < 0.35
    assert job.sqnr() > ACCURATE_DB


@EFFORTS
def test_scalar_integer_and_boolean_inputs(converted, effort):
    model = build(
        """(float[4, 32] x, float gain, int64 shift, bool[4, 32] kept) => (float[4, 32] y) {
            offset = Cast<to = 1>(shift) scaled = Mul(x, gain) moved = Add(scaled, offset)
            chosen = Where(kept, moved, x) y = MatMul(chosen, w)
        }""",
        w=weight(32, 32),
    )

    def feed(seed):
        return {
            "x": normal(4, 32, seed=seed),
            "gain": np.array(1 + seed % 3 / 4, np.float32),
            "shift": np.array(seed % 2),
            "kept": normal(4, 32, seed=seed + 5000) > 0,
        }

    job = converted(model, feed, effort=effort)
    nodes = {node.name: node for node in job.result.report.nodes}
    assert (nodes["y"].precision, nodes["chosen"].precision) == ("int8", "float32")
    assert "no integer kernel for Where" in nodes["chosen"].reason
    assert job.sqnr() > ACCURATE_DB
