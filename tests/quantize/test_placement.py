"""What runs in integers, read from onnxruntime's own optimized graph."""

import numpy as np
import onnx
import pytest

from graphs import build, normal, operators, residual_net, run, runtime_operators, sqnr, weight
from projects import target_file

FLOAT_PRODUCTS = {
    "Conv",
    "FusedConv",
    "NhwcFusedConv",
    "Gemm",
    "FusedGemm",
    "MatMul",
    "FusedMatMul",
}


@pytest.fixture
def quantized(project):
    def convert(*arguments, **keys):
        job = project(*arguments, **keys)
        job.convert()
        return job

    return convert


def constants(path):
    return {i.name: onnx.numpy_helper.to_array(i) for i in onnx.load(path).graph.initializer}


def test_a_residual_network_is_integer_from_end_to_end(quantized):
    job = quantized(residual_net())
    kernels = runtime_operators(job.quantized)
    assert (kernels["QLinearConv"], kernels["QLinearAdd"], kernels["QGemm"]) == (3, 1, 1)
    assert (kernels["QuantizeLinear"], kernels["DequantizeLinear"]) == (1, 0)
    assert job.sqnr() > 30
    stored, plan = constants(job.quantized), job.read("plan")["tensors"]
    assert stored["inner_weight_quantized"].dtype == np.int8
    assert stored["inner_bias_quantized"].dtype == np.int32
    assert stored["inner_weight_scale"].shape == (32,)
    assert plan["pool"]["derived_from"] == "act"
    np.testing.assert_array_equal(
        stored["inner_bias_scale"], np.float32(plan["pool"]["scale"]) * stored["inner_weight_scale"]
    )


@pytest.mark.parametrize(
    "between",
    [
        "m = Clip(c, zero, six)",
        "m = LeakyRelu(c)",
        "s = Sigmoid(c) m = Mul(c, s)",
        "g = GlobalAveragePool(c) s = Sigmoid(g) m = Mul(c, s)",
        "p = AveragePool<kernel_shape = [2, 2]>(c) m = Add(p, six)",
        "p = MaxPool<kernel_shape = [2, 2]>(c) m = Mul(p, six)",
        "a, b = Split<axis = 1>(c) m = Concat<axis = 1>(b, a)",
        "m = Resize(c, , double)",
        "m = Slice(c, start, stop, axis)",
        "m = Gather<axis = 2>(c, axis)",
        "m = Transpose<perm = [0, 1, 3, 2]>(c)",
        "u = Unsqueeze(c, axis) s = Squeeze(u, axis) m = Reshape(s, shape)",
        "e = Expand(c, twice) m = Tile(e, twice)",
        "j = Concat<axis = 1>(c, c, c, c) m = DepthToSpace<blocksize = 2>(j)",
        "m = MatMul(c, c)",
    ],
)
def test_operators_between_layers_stay_in_integers(quantized, between):
    model = build(
        f"(float[1, 8, 8, 8] x) => (float[N, 8, H, W] y) "
        f"{{ c = Conv(x, w) {between} y = Conv<pads = [1, 1, 1, 1]>(m, v) }}",
        w=weight(8, 8, 1, 1),
        v=weight(8, 8, 3, 3),
        zero=0.0,
        six=6.0,
        double=np.float32([1, 1, 2, 2]),
        start=[1],
        stop=[7],
        axis=[2],
        shape=[1, 8, 4, 16],
        twice=[2, 1, 1, 1],
    )
    job = quantized(model)
    kernels = runtime_operators(job.quantized)
    assert (kernels["QuantizeLinear"], kernels["DequantizeLinear"]) == (1, 1), kernels
    assert job.read("report")["integer_mac_share"] == 1
    assert job.sqnr() > 26


UNEVEN = np.float32([1, 16, 0.06, 4, 64, 0.25])  # a wrong channel axis loses the small ones


@pytest.mark.parametrize(
    ("shape", "body", "w", "axis"),
    [
        ("1, 4, 9", "y = Conv(x, w)", (6, 4, 3), 0),
        ("1, 4, 5, 5, 5", "y = Conv(x, w, b)", (6, 4, 3, 3, 3), 0),
        ("1, 6, 7, 7", "y = Conv<group = 6>(x, w, b)", (6, 1, 3, 3), 0),
        ("1, 4, 7, 7", "y = Conv<group = 2>(x, w, b)", (6, 2, 3, 3), 0),
        ("2, 6", "y = Gemm(x, w, b)", (6, 6), 1),
        ("2, 6", "y = Gemm<transB = 1, alpha = 2.0>(x, w)", (6, 6), 0),
        ("2, 6", "y = MatMul(x, w)", (6, 6), 1),
        ("1, 5, 6", "m = MatMul(x, w) y = Add(m, b)", (6, 6), 1),
        ("N, 5, 6", "m = MatMul(x, w) y = Add(b, m)", (6, 6), 1),
    ],
)
def test_layers_get_integer_kernels_and_a_scale_for_each_channel(quantized, shape, body, w, axis):
    output = ", ".join("ABCDE"[: shape.count(",") + 1])
    uneven = normal(*w) * UNEVEN.reshape(-1, *[1] * (len(w) - axis - 1))
    job = quantized(
        build(f"(float[{shape}] x) => (float[{output}] y) {{ {body} }}", w=uneven, b=normal(6))
    )
    assert not FLOAT_PRODUCTS & set(runtime_operators(job.quantized))
    assert job.read("report")["integer_mac_share"] == 1
    (stored,) = (a for a in constants(job.quantized).values() if a.ndim > 1 and a.dtype == np.int8)
    assert np.abs(np.moveaxis(stored, axis, 0)).reshape(6, -1).max(axis=1).min() >= 60
    assert job.sqnr() > 25


@pytest.mark.parametrize(
    ("signature", "body", "w", "axis"),
    [
        (
            "(float[1, 6, 5, 5] x) => (float[1, 6, 7, 7] y)",
            "ConvTranspose(x, w, b)",
            (6, 6, 3, 3),
            1,
        ),
        ("(float[6, 2] x) => (float[2, 6] y)", "Gemm<transA = 1>(x, w)", (6, 6), 1),
        ("(float[6, 6] x) => (float[6, 6] y)", "MatMul(w, x)", (6, 6), 0),
    ],
)
def test_without_an_integer_kernel_the_weights_still_shrink(quantized, signature, body, w, axis):
    uneven = normal(*w) * UNEVEN.reshape(-1, *[1] * (len(w) - axis - 1))
    job = quantized(build(f"{signature} {{ y = {body} }}", w=uneven, b=normal(6, scale=0.01)))
    assert job.precisions()["y"] == "int8_weights"
    assert job.read("report")["integer_mac_share"] == 0
    assert not {"Cast", "DequantizeLinear"} & set(runtime_operators(job.quantized))
    expected, actual = (np.moveaxis(y, 1 + axis, 0) for y in job.outputs())
    assert min(map(sqnr, expected, actual)) > 35


def test_a_text_model_keeps_its_mask_and_indices_exact(quantized):
    model = build(
        """(int64[N, 12] ids, float[N, 1, 12] mask) => (float[N, 12, 32] y) {
            words = Gather(table, ids)
            query = MatMul(words, w)
            keys = Transpose<perm = [0, 2, 1]>(words)
            scores = MatMul(query, keys)
            penalty = Mul(mask, lowest)
            masked = Add(scores, penalty)
            attention = Softmax(masked)
            mixed = MatMul(attention, words)
            y = MatMul(mixed, v)
        }""",
        table=normal(500, 32) * np.geomspace(0.05, 1, 500, dtype=np.float32)[:, None],
        w=weight(32, 32) / 4,
        v=weight(32, 32, seed=1),
        lowest=-3.4e38,
    )

    def feed(seed):
        ids = np.random.default_rng(seed).integers(0, 500, (1, 12))
        return {"ids": ids, "mask": np.float32(np.arange(12) > 3 + seed % 8).reshape(1, 1, 12)}

    job = quantized(model, feed)
    assert job.precisions()["words"] == "int8_weights"
    assert job.precisions()["masked"] == "float32"
    assert job.read("report")["sizes"]["ratio"] < 0.35
    assert job.sqnr() > 28


def test_a_decode_tail_stays_float(quantized):
    model = build(
        """(float[1, 8, 8, 8] x) => (float[1, 7, 8, 8] y) {
            raw = Conv(x, w)
            unit = Sigmoid(raw)
            boxes = Mul(unit, size)
            logits = Conv(x, v)
            scores = Sigmoid(logits)
            y = Concat<axis = 1>(boxes, scores)
        }""",
        w=weight(4, 8, 1, 1),
        v=weight(3, 8, 1, 1),
        size=640.0,
    )
    job = quantized(model)
    expected, actual = job.outputs()
    assert sqnr(expected[:, :, 4:], actual[:, :, 4:]) > 30
    assert job.precisions()["y"] == "float32"


@pytest.mark.parametrize(
    ("symmetric", "low", "kept"), [(False, 0.0, 0), (False, 0.5, 1), (True, 0.0, 1)]
)
def test_an_activation_is_dropped_only_where_quantizing_clamps_alike(
    quantized, tmp_path, symmetric, low, kept
):
    model = build(
        "(float[1, 8, 8, 8] x) => (float[1, 8, 8, 8] y) { c = Conv(x, w) y = Clip(c, low, high) }",
        w=weight(8, 8, 1, 1),
        low=low,
        high=2.0,
    )
    target = target_file(tmp_path, activations={"dtype": "uint8", "symmetric": symmetric})
    job = quantized(model, target=target, calibration_type="minmax")
    assert operators(job.quantized)["Clip"] == kept
    assert runtime_operators(job.quantized)["QLinearConv"] == 1
    assert job.sqnr() > 30


@pytest.mark.parametrize("channels", [3, 5, 16])
def test_limited_pairs_cannot_saturate(quantized, tmp_path, channels):
    """Large inputs and like weights are the worst case for x86 kernels without VNNI."""
    model = build(
        f"(float[1, {channels}, 6, 6] x) => (float[1, 16, 4, 4] y, float[1, {channels}, 6, 16] z) "
        "{ y = Conv(x, w) z = MatMul(x, v) }",
        w=1 + normal(16, channels, 3, 3, scale=0.5),
        v=-1 + normal(6, 16, scale=0.5),
    )
    job = quantized(
        model,
        lambda seed: {"x": 20 + normal(1, channels, 6, 6, seed=seed)},
        target=target_file(tmp_path, weights={"granularity": "channel", "limit_pairs": "always"}),
    )
    stored = constants(job.quantized)
    for rows in (
        stored["y_weight_quantized"].transpose(0, 2, 3, 1),
        stored["z_weight_quantized"].T,
    ):
        rows = rows.reshape(16, -1).astype(int)
        assert np.abs(rows[:, :-1:2] + rows[:, 1::2]).max() * 255 < 2**15
    exact = run(job.quantized, job.feed(0), optimize=False)
    assert min(map(sqnr, exact, run(job.quantized, job.feed(0)))) > 55


@pytest.mark.parametrize(
    ("w", "gain"),
    [
        (normal(8, 8, 1, 1, scale=1e-7), 1.0),
        (weight(8, 8, 1, 1) * np.float32(np.arange(8) > 0).reshape(8, 1, 1, 1), 1.0),
        (weight(8, 8, 1, 1), 0.0),
    ],
    ids=["tiny weights", "zero channel", "zero activation"],
)
def test_degenerate_numbers_keep_the_bias(quantized, w, gain):
    model = build(
        "(float[1, 8, 4, 4] x) => (float[1, 8, 4, 4] y) { y = Conv(x, w, b) }", w=w, b=5 + normal(8)
    )
    job = quantized(model, lambda seed: {"x": gain * normal(1, 8, 4, 4, seed=seed)})
    assert job.sqnr() > 35


def test_layers_that_share_a_weight_get_their_own_bias_scale(quantized):
    model = build(
        "(float[1, 8, 4, 4] a, float[1, 8, 4, 4] b) => (float[1, 8, 4, 4] y, float[1, 8, 4, 4] z) "
        "{ y = Conv(a, w, bias) z = Conv(b, w, bias) }",
        w=weight(8, 8, 1, 1),
        bias=normal(8),
    )
    job = quantized(
        model,
        lambda seed: {"a": normal(1, 8, 4, 4, seed=seed), "b": normal(1, 8, 4, 4, seed=seed) * 10},
    )
    assert min(job.sqnr(0), job.sqnr(1)) > 30
    assert sum(array.ndim == 4 for array in constants(job.quantized).values()) == 1


@pytest.mark.parametrize(
    ("pattern", "node"), [("inner", "inner"), ("inn*", "inner"), ("norm", "stem"), ("Gemm", "y")]
)
def test_an_excluded_layer_really_runs_in_float(quantized, pattern, node):
    job = quantized(residual_net(), exclude=pattern)
    assert job.precisions()[node] == "float32"
    kernels = runtime_operators(job.quantized)
    assert kernels["QLinearConv"] + kernels["QGemm"] == 3
    assert job.sqnr() > 30


def test_a_float_layer_between_integer_ones_is_not_requantized_by_the_runtime(quantized):
    model = build(
        "(float[1, 8, 4, 4] x) => (float[1, 8, 4, 4] y) "
        "{ a = Conv(x, w) b = Conv(a, w) y = Conv(b, w) }",
        w=weight(8, 8, 1, 1),
    )
    assert runtime_operators(quantized(model, exclude="b").quantized)["QLinearConv"] == 2


def test_weights_can_take_one_scale(quantized):
    job = quantized(residual_net(), weight_granularity="tensor")
    assert constants(job.quantized)["inner_weight_scale"].shape == ()
    assert job.sqnr() > 25


def test_a_branch_can_read_a_quantized_tensor(quantized):
    model = build(
        """(float[1, 8, 4, 4] x) => (float[1, 8, 4, 4] y) {
            c = Conv(x, w)
            total = ReduceSum<keepdims = 0>(x)
            flag = Greater(total, zero)
            y = If(flag) <
                then_branch = up () => (float[1, 8, 4, 4] u) { u = Conv(c, w) },
                else_branch = down () => (float[1, 8, 4, 4] d) { d = Neg(c) }
            >
        }""",
        w=weight(8, 8, 1, 1),
        zero=0.0,
    )
    assert quantized(model).sqnr() > 28


@pytest.mark.parametrize("clamp", ["Relu(m)", "Clip(m, low, high)"])
@pytest.mark.parametrize("layer", ["MatMul(x, w)", "Gemm(x, w, b)"])
def test_a_clamp_before_a_float_node_does_not_cost_the_integer_kernel(quantized, layer, clamp):
    model = build(
        f"(float[8, 16] x) => (float[8, 16] y) {{ m = {layer} r = {clamp} y = Softmax(r) }}",
        w=weight(16, 16),
        b=normal(16),
        low=-0.5,
        high=1.0,
    )
    job = quantized(model)
    assert not FLOAT_PRODUCTS & set(runtime_operators(job.quantized))
    assert job.sqnr() > 30


def test_repeated_names_and_an_input_that_is_an_output(quantized):
    model = residual_net()
    model.graph.output.append(model.graph.input[0])
    for node in model.graph.node:
        node.name = "same"
    job = quantized(model)
    assert len(job.precisions()) == len(model.graph.node) - 1  # all but the folded batch norm
    assert run(job.quantized, job.feed(0))[1].tobytes() == job.feed(0)["x"].tobytes()
