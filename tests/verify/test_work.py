"""The shares of integer work and of 8-bit weights, against counts by hand and by the profiler."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from generated.graph import generate
from generated.trial import Outcome, convert, write_project
from graphs import build, normal, weight
from profiled_work import profiled_share
from projects import cli
from quantline.verify.work import count_work

X = {"x": normal(1, 4, 16)}
INTEGERS = 4 * 16 * 16  # the MACs of the one integer product that each model below begins with
CONSTANTS = {
    "q": np.ones((16, 16), np.int8),
    "w": weight(16, 16),
    "kernel": weight(6, 4, 3),
    "qkv": weight(16, 48),
    "bias": normal(48),
    "gates": weight(1, 32, 16),
    "recurrent": weight(1, 32, 8),
    "three": np.int64(3),
    "yes": np.bool_(True),
}
LOOP = """Loop(three, yes, x) <body = b (int64 i, bool c, float[1, 4, 16] h) => (bool d, float[1, 4, 16] g) {
    d = Identity(c) g = MatMul(h, w) }>"""  # noqa: E501
BRANCH = """If(yes) <then_branch = a () => (float[1, 4, 16] t) { t = MatMul(x, w) },
    else_branch = b () => (float[1, 4, 16] e) { u = MatMul(x, w) e = MatMul(u, w) }>"""
FLOAT_WORK = {
    'com.microsoft.FusedConv<activation = "Relu">(x, kernel)': 6 * 14 * 4 * 3,
    "com.microsoft.FusedMatMul<transA = 1>(x, x)": 16 * 16 * 4,
    "com.microsoft.Attention<num_heads = 2>(x, qkv, bias)": 4 * 16 * 48 + 2 * 4 * 4 * 16,
    "com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x)": 2 * 4 * 4 * 16,
    "LSTM<hidden_size = 8>(x, gates, recurrent)": 4 * 32 * (16 + 8),
    'Einsum<equation = "bsi,io->bso">(x, w)': 4 * 16 * 16,
    LOOP: 3 * 4 * 16 * 16,
    BRANCH: 4 * 16 * 16,
}


def with_domains(model):
    for domain in ("com.microsoft", "ai.onnx.ml"):
        model.opset_import.append(onnx.helper.make_opsetid(domain, 1))
    return model


@pytest.mark.parametrize("operator", FLOAT_WORK, ids=lambda text: text[:24])
def test_every_operator_that_multiplies_is_counted(operator):
    body = f"u8, s, z = DynamicQuantizeLinear(x) n = MatMulInteger(u8, q, z) y = {operator}"
    model = build(f"(float[1, 4, 16] x) => (int32[1, 4, 16] n, y) {{ {body} }}", **CONSTANTS)
    model.graph.node[1].name = 'a "name" that\nbreaks \\ JSON'
    work = count_work(ir.from_proto(with_domains(model)), X, (), None)
    assert (work.integer_macs, work.macs.total()) == (INTEGERS, INTEGERS + FLOAT_WORK[operator])
    assert work.uncounted == []


def test_weights_count_by_the_type_that_they_are_stored_in():
    body = """a = DequantizeLinear<axis = 0, block_size = 8>(q, scales) b = MatMul(x, a)
        c = QuantizeLinear(w, one) d = DequantizeLinear(c, one) e = MatMul(b, d)
        f = MatMul(e, qkv) y = Add(f, bias)"""
    constants = {name: CONSTANTS[name] for name in ("q", "w", "qkv", "bias")}
    constants |= {"scales": np.ones((2, 16), np.float32), "one": 1.0}
    model = build(f"(float[1, 4, 16] x) => (y) {{ {body} }}", 21, 10, **constants)
    assert count_work(ir.from_proto(model), X, (), None).weight_share(8) == 512 / (512 + 768)


@pytest.mark.parametrize("seed", [2, 8, 15])
def test_the_share_is_that_of_onnxruntimes_profile(seed, tmp_path):
    run = convert(write_project(generate(seed), tmp_path, Outcome(seed, "arm", "fast"), True))
    profiled = profiled_share(run.files.quantized, run.prepared.workload.feed)
    assert 0.05 < profiled < 0.95, "this seed no longer tells anything"
    assert run.measured.integer_mac_share == pytest.approx(profiled, abs=0.02)


def test_work_that_cannot_be_counted_is_unknown_and_named_as_the_cause(project):
    body = """h = MatMul(x, w)
        y = ai.onnx.ml.SVMRegressor<kernel_type = "RBF", n_supports = 200, rho = [0.5],
            kernel_params = [0.1, 0.0, 1.0]>(h)"""
    model = build(f"(float[1, 8] x) => (float[1, 1] y) {{ {body} }}", w=weight(8, 8))
    for name, values in (("support_vectors", normal(1600)), ("coefficients", normal(200) ** 2)):
        model.graph.node[1].attribute.append(onnx.helper.make_attribute(name, values.tolist()))
    job = project(with_domains(model), count=8, target="arm")
    result, report = cli("convert", job.config), job.read("report")
    assert (report["integer_mac_share"], report["uncounted_nodes"]) == (None, ["y"])
    assert report["integer_weight_share"] == 64 / (64 + 1600)
    first, *summary, last = result.output.partition("\n\n")[2].splitlines()
    assert first.startswith("Nearly nothing was quantized")
    assert "ai.onnx.ml.SVMRegressor" in first
    assert any(line.split()[:4] == ["Work", "in", "integers", "unknown"] for line in summary)
    assert "nearly nothing was quantized" in last
    page = (job.output / "model_report.html").read_text("utf-8")
    assert ("Unknown" in page, "Fit to ship" in page) == (True, False)
