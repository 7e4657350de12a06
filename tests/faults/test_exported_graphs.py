"""Forms that exporters write: control flow, selections, custom operators, external weights."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import onnxruntime_extensions
import pytest

from graphs import build, large_tensors, normal, operators, residual_net, run, sqnr, weight
from projects import cli
from quantline import QuantlineError, from_onnx
from quantline.metrics.selections import paired

BODIES = {
    "If": """y = If(flag) <
        then_branch = a () => (float[4, 64] one) { one = MatMul(x, w1) },
        else_branch = b () => (float[4, 64] two) { two = Gemm<transB = 1>(x, w2, bias) }
    >""",
    "Loop": """y = Loop(turns, , x) <body = a (int64 i, bool go, float[4, 64] state)
        => (bool on, float[4, 64] next) {
        on = Identity(go)
        product = MatMul(state, w1)
        outer = MatMul(x, w2)
        sum = Add(product, outer)
        next = Tanh(sum)
    }>""",
    "Scan": """y = Scan<num_scan_inputs = 1, body = a (float[64] row) => (float[64] out) {
        product = MatMul(row, w1)
        out = MatMul(product, w2)
    }>(x)""",
    "nested": """y = If(flag) <
        then_branch = a () => (float[4, 64] one) {
            one = If(flag) <
                then_branch = c () => (float[4, 64] three) { three = MatMul(x, w1) },
                else_branch = d () => (float[4, 64] four) { four = Neg(x) }
            >
        },
        else_branch = b () => (float[4, 64] two) { two = MatMul(x, w2) }
    >""",
}


def with_body(kind):
    constants = {
        "w1": weight(64, 64),
        "w2": weight(64, 64, seed=1),
        "bias": normal(64),
        "turns": np.int64(3),
    }
    return build(
        f"(float[4, 64] x, bool flag) => (float[4, 64] y) {{ {BODIES[kind]} }}", **constants
    )


def flagged(seed):
    return {"x": normal(4, 64, seed=seed), "flag": np.array(seed % 2 == 0)}


@pytest.mark.parametrize("effort", ["fast", "default"])
@pytest.mark.parametrize("target", ["cpu", "arm", "tensorrt"])
@pytest.mark.parametrize("kind", BODIES)
def test_weights_inside_control_flow_are_8_bit(project, kind, target, effort):
    job = project(with_body(kind), flagged, target=target, effort=effort)
    job.convert(until="quantize")
    nodes = job.read("plan")["nodes"].values()
    layers = [node["precision"] for node in nodes if node["op_type"] in ("Gemm", "MatMul")]
    assert len(layers) == 2 and set(layers) <= {"int8", "dynamic", "int8_weights"}
    assert large_tensors(job.quantized, 64 * 64) == {"int8": 2}
    assert job.sqnr() > 30


def test_convolutions_with_weights_of_their_own_in_both_branches(project):
    def branch(name, seed):
        return build(
            f"() => (float[1, 16, 6, 6] {name}) {{ {name} = Conv(x, w_{name}) }}",
            **{f"w_{name}": weight(16, 16, 3, 3, seed=seed)},
        ).graph

    model = build("(float[1, 16, 8, 8] x, bool flag) => (float[1, 16, 6, 6] y) { y = Identity(x) }")
    choice = onnx.helper.make_node(
        "If", ["flag"], ["y"], "y", then_branch=branch("one", 1), else_branch=branch("two", 2)
    )
    model.graph.node[0].CopyFrom(choice)
    job = project(
        model,
        lambda s: {"x": normal(1, 16, 8, 8, seed=s), "flag": np.array(s % 2 == 0)},
        target="arm",
    )
    report = job.convert().report
    assert (report.verdict, job.sqnr() > 30) == ("good", True)
    assert large_tensors(job.quantized, 16 * 16 * 9) == {"int8": 2}
    job.configure(exclude="two")
    job.convert(until="quantize")
    assert large_tensors(job.quantized, 16 * 16 * 9) == {"int8": 1, "float32": 1}


def detector():
    return build(
        """(float[1, 40, 16] x) => (float[K, 4] kept_boxes, float[K] kept_scores, int64[K] places) {
            raw = MatMul(x, w1)
            jitter = Tanh(raw)
            boxes = Add(jitter, anchors)
            logits = MatMul(x, w2)
            odds = Sigmoid(logits)
            scores = Transpose<perm = [0, 2, 1]>(odds)
            picked = NonMaxSuppression(boxes, scores, most, overlap, least)
            places = Gather<axis = 1>(picked, two)
            flat_boxes = Squeeze(boxes)
            flat_scores = Squeeze(scores)
            kept_boxes = Gather(flat_boxes, places)
            kept_scores = Gather(flat_scores, places)
        }""",
        w1=weight(16, 4),
        w2=weight(16, 1) / 16,
        anchors=np.float32(np.arange(40)[:, None] * 37 % 41 * 20 + [0, 0, 10, 10]),
        most=[40],
        overlap=np.float32([0.5]),
        least=np.float32([0]),
        two=np.int64(2),
    )


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_detections_that_swap_places_are_no_error(project, effort):
    job = project(detector(), target="arm", effort=effort)
    report = job.convert().report
    assert (report.verdict, report.integer_mac_share > 0.7) == ("good", True)
    assert job.sqnr(0) < 20  # by position, the swaps would make it look degraded
    assert all(
        node.precision == "float32"
        for node in report.nodes
        if node.op_type in ("Gather", "NonMaxSuppression")
    )


def test_a_missing_detection_costs_only_itself():
    boxes, scores = normal(6, 4), np.linspace(0.9, 0.4, 6, dtype=np.float32)
    order = [5, 0, 2, 3, 4]
    expected, actual = paired(
        {"b": boxes, "s": scores}, {"b": boxes[order], "s": scores[order]}, [["b", "s"]]
    )
    np.testing.assert_array_equal(expected["b"][:5], actual["b"])
    assert expected["s"][5] == scores[1]


@pytest.mark.parametrize(
    "tail",
    [
        "high = Greater(product, zero) where = NonZero(high) "
        "pairs = Transpose(where) y = GatherND(product, pairs)",
        "flat = Reshape(product, line) y, places = TopK(flat, five)",
    ],
)
def test_tails_of_unknown_length_convert_and_keep_their_index_arithmetic(project, tail):
    model = build(
        f"(float[8, 16] x) => (float[K] y) {{ product = MatMul(x, w) {tail} }}",
        w=weight(16, 8),
        zero=0.0,
        line=[-1],
        five=[5],
    )
    job = project(model, target="tflite", backend="onnxruntime")
    assert job.convert().verdict == "good"
    assert {name for name, precision in job.precisions().items() if precision != "float32"} <= {
        "product",
        "flat",
        "y",
    }


@pytest.mark.parametrize(("op_type", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_layers_that_stay_float_have_their_cause_in_the_report(project, op_type, gates):
    model = build(
        f"""(float[5, 1, 16] x) => (float[5, 1, 1, 4] y) {{
            states = {op_type}<hidden_size = 16>(x, w, r)
            y = MatMul(states, head)
        }}""",
        w=weight(1, 16 * gates, 16) * 4,
        r=weight(1, 16 * gates, 16, seed=1),
        head=weight(16, 4),
    )
    report = project(model, target="arm").convert().report
    (finding,) = (finding for finding in report.findings if finding.kind == "float_nodes")
    assert (report.verdict, finding.nodes) == ("good", ["states"])
    assert "only where they are faster, and arm cannot be timed here" in finding.detail


def test_an_unknown_operator_is_named_and_its_library_can_be_loaded(project):
    model = build(
        """(float[4, 16] x) => (float[4, 8] y) {
            first = MatMul(x, w1)
            negative, positive = ai.onnx.contrib.NegPos(first)
            y = MatMul(positive, w2)
        }""",
        w1=weight(16, 16),
        w2=weight(16, 8),
    )
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    job = project(model, target="arm", effort="default", data_dir="x")
    with pytest.raises(QuantlineError, match=r"ai\.onnx\.contrib:NegPos.*custom_op_library"):
        job.convert()
    job.configure(custom_op_library="model.onnx")
    with pytest.raises(QuantlineError, match="custom_op_library: cannot load"):
        job.convert()
    job.configure(custom_op_library=onnxruntime_extensions.get_library_path())
    report = job.convert().report
    assert (report.verdict, report.integer_mac_share) == ("good", 1)
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
    (y,) = onnxruntime.InferenceSession(job.quantized, options).run(None, job.feed(99))
    assert sqnr(np.maximum(job.feed(99)["x"] @ weight(16, 16), 0) @ weight(16, 8), y) > 25
    assert (
        cli("evaluate", job.config).exit_code
        == cli("infer", job.config, job.folder / "x" / "0.npy").exit_code
        == 0
    )


def with_external_weights(job):
    onnx.save(residual_net(), job.model_path, save_as_external_data=True, location="weights.bin")


@pytest.mark.parametrize("effort", ["fast", "default"])
@pytest.mark.parametrize("limit", [30_000, 2**30])
def test_external_and_large_weights_convert_from_another_folder(
    project, monkeypatch, tmp_path, limit, effort
):
    job = project(residual_net(), target="arm", effort=effort)
    job.convert()
    expected = run(job.quantized, job.feed(99))
    with_external_weights(job)
    job.configure(working_dir="out")
    monkeypatch.chdir(job.folder / "x")
    monkeypatch.setattr(
        "quantline.graph.large.LARGE_BYTES", limit
    )  # so that this model counts as one
    result = job.convert()
    assert (job.folder / "out" / "model_optimized_float_model.onnx.data").exists() == (
        limit < 2**30
    )
    assert sqnr(expected, run(result.model_path, job.feed(99))) > 45
    assert all(
        stage.cached
        for stage in job.convert().report.stages
        if stage.name in ("prepare", "quantize")
    )

    weights = np.fromfile(job.folder / "weights.bin", np.float32)
    (weights * 2).tofile(job.folder / "weights.bin")
    assert not any(stage.cached for stage in job.convert().report.stages)


def test_a_quantized_model_that_is_still_large_has_its_weights_beside_it(project, monkeypatch):
    monkeypatch.setattr("quantline.graph.large.LARGE_BYTES", 10_000)
    job = project(residual_net(), target="arm")
    report = job.convert().report
    assert job.quantized.with_name(f"{job.quantized.name}.data").exists()
    assert 0.25 < report.sizes.ratio < 0.35
    assert job.sqnr() > 30
    assert operators(job.quantized)["Conv"] == 3


@pytest.mark.parametrize("how", ["parent", "absolute", "link"])
def test_external_weights_cannot_lie_outside_the_models_folder(project, tmp_path, monkeypatch, how):
    job = project(residual_net(), count=2)
    with_external_weights(job)
    (inner := tmp_path / "inner").mkdir()
    model = onnx.load(job.model_path, load_external_data=False)
    (inner / "link.bin").symlink_to(tmp_path / "weights.bin")
    location = {
        "parent": "../weights.bin",
        "absolute": str(tmp_path / "weights.bin"),
        "link": "link.bin",
    }[how]
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = location if entry.key == "location" else entry.value
    (inner / "m.onnx").write_bytes(model.SerializeToString())
    monkeypatch.chdir(inner)
    for command in (
        ["quantize", "m.onnx", "-u"],
        ["check", "m.onnx"],
        ["tools", "convert_fp32_to_fp16", "m.onnx", "o.onnx"],
        ["compile", "m.onnx", "--target", "cpu", "-o", "o"],
    ):
        result = cli(*command)
        assert (result.exit_code, "outside its folder" in result.output) == (2, True), command
    with pytest.raises(QuantlineError, match="outside its folder"):
        from_onnx("m.onnx")


def test_an_output_never_replaces_the_weights_or_a_sample(project, monkeypatch):
    job = project(residual_net(), count=2)
    with_external_weights(job)
    monkeypatch.chdir(job.folder)
    for output, message in (
        ("weights.bin", "would replace weights.bin"),
        ("x/0.npy", "is no .onnx file"),
    ):
        before = (job.folder / output).read_bytes()
        result = cli("quantize", "model.onnx", "-c", "x", "-o", output)
        assert (result.exit_code, message in result.output) == (2, True)
        assert (job.folder / output).read_bytes() == before


@pytest.mark.parametrize(
    ("loudness", "verdict", "precision"),
    [(1.0, "unverified", "int8_weights"), (0.003, "good", "int8")],
)
def test_a_model_that_draws_random_numbers_says_so(project, loudness, verdict, precision):
    model = build(
        """(float[8, 32] x) => (float[8, 32] y) {
            noise = RandomNormalLike(x)
            quiet = Mul(noise, loudness)
            noisy = Add(x, quiet)
            y = MatMul(noisy, w)
        }""",
        loudness=loudness,
        w=weight(32, 32),
    )
    job = project(model, target="arm", effort="default")
    result = job.convert()
    assert (result.verdict, result.ok, job.precisions()["y"]) == (verdict, True, precision)
    assert any("draws random numbers, first in noise" in warning for warning in result.warnings)


def test_a_random_model_still_takes_a_float_format(project):
    text = """(float[8, 32] x) => (float[8, 32] y) {
        noise = RandomNormalLike(x)
        y = MatMul(noise, w)
    }"""
    job = project(build(text, w=weight(32, 32)), precision="fp16", effort=None)
    job.convert()
    assert job.precisions()["y"] == "float16"


def test_another_build_of_an_operator_library_redoes_the_stages(project, tmp_path):
    library, job = tmp_path / "operators.so", project(residual_net())
    built = Path(onnxruntime_extensions.get_library_path()).read_bytes()
    job.configure(custom_op_library=library.name)
    for content, cached in ((built, False), (built, True), (built + b"\0", False)):
        library.write_bytes(content)
        # A process can hold only one build of a library.
        subprocess.run([sys.executable, "-m", "quantline", "convert", job.config], check=True)
        stages = {stage["name"]: stage["cached"] for stage in job.read("report")["stages"]}
        assert stages["calibrate"] == stages["verify"] == cached
