"""Stages, caching, the report and the exit statuses."""

import json

import numpy as np
import onnx
import pytest

from graphs import build, normal, residual_net, run, sqnr, weight
from projects import cli, snapshot

CACHED_STAGES = ["prepare", "calibrate", "quantize", "verify"]


@pytest.fixture
def job(project):
    return project(residual_net())


def redone(result):
    return [s.name for s in result.report.stages if s.name in CACHED_STAGES and not s.cached]


def test_the_flat_six_line_config_converts(job, monkeypatch):
    job.config.write_text(
        "onnx_model: model.onnx\ntarget: cpu\ninput_shape: 1x3x16x16\nlayout: NCHW\n"
        "preprocess_on: false\ncal_data_dir: x\n"
    )
    monkeypatch.chdir(job.folder)
    result = cli("convert", "config.yaml")
    assert result.exit_code == 0
    assert result.output.splitlines()[-1].startswith("Verdict: good")
    for word in ("smaller", "Latency", "Cosine", "SQNR", "Causes of the error", "Work in integers"):
        assert word in result.output
    assert {path.name for path in job.output.glob("model*")} == {
        "model.log",
        "model_optimized_float_model.onnx",
        "model_original_float_model.onnx",
        "model_plan.json",
        "model_quantized_model.onnx",
        "model_report.html",
        "model_report.json",
        "model_statistics.npz",
    }
    assert "Verdict: good" in (job.output / "model.log").read_text()


def test_the_report_matches_an_independent_measurement(project):
    job = project(residual_net(), count=10, exclude="last")
    job.convert()
    report = job.read("report")
    expected, actual = (
        np.ravel([run(model, job.feed(seed)) for seed in range(10)])
        for model in (job.model, job.quantized)
    )
    (output,) = report["outputs"]
    assert output["sqnr_db"] == pytest.approx(sqnr(expected, actual), abs=0.01)
    cosine = expected @ actual / np.linalg.norm(expected) / np.linalg.norm(actual)
    assert output["cosine"] == pytest.approx(cosine, abs=1e-6)
    assert report["sizes"]["float_bytes"] == job.model_path.stat().st_size
    assert report["sizes"]["quantized_bytes"] == job.quantized.stat().st_size
    macs = {"stem": 16 * 16 * 32 * 27, "inner": 8 * 8 * 32 * 288, "last": 36 * 64 * 288, "y": 640}
    nodes = {node["name"]: node for node in report["nodes"]}
    assert {name: node["macs"] for name, node in nodes.items() if node["macs"]} == macs
    if b"stem_padded" in job.quantized.read_bytes():  # the file's stem has a fourth input channel
        macs["stem"] = 16 * 16 * 32 * 36
    assert report["integer_mac_share"] == pytest.approx(1 - macs["last"] / sum(macs.values()))
    assert nodes["stem"]["absorbed"] == ["norm"]
    assert 25 < nodes["inner"]["sqnr_db"] < nodes["stem"]["sqnr_db"] + 6 < 55


def test_a_change_redoes_exactly_the_stages_that_depend_on_it(job):
    assert redone(job.convert()) == CACHED_STAGES
    first = job.quantized.read_bytes()
    assert redone(job.convert()) == []
    assert redone(job.convert(force=True)) == CACHED_STAGES
    assert job.quantized.read_bytes() == first

    job.quantized.write_bytes(b"damaged")
    assert redone(job.convert()) == ["quantize"]
    assert redone(job.convert(overrides=["calibration_type=minmax"])) == ["quantize", "verify"]
    for seed in range(20):
        np.save(job.folder / "x" / f"{seed}.npy", normal(1, 3, 16, 16, seed=seed + 500))
    assert redone(job.convert()) == ["calibrate", "quantize", "verify"]
    assert redone(job.convert(overrides=["scale_value=0.5"])) == CACHED_STAGES


@pytest.mark.parametrize("method", ["max", "percentile", "kl", "mse", "average"])
def test_every_range_method_converts(job, method):
    assert job.convert(overrides=[f"calibration_type={method}"]).verdict == "good"


def test_until_stops_and_leaves_no_report_of_another_model(job):
    assert cli("convert", job.config, "--until", "calibrate").exit_code == 0
    assert job.optimized.exists()
    assert not job.quantized.exists()
    assert job.convert().report_path.exists()
    job.convert(until="quantize", overrides=["calibration_type=average"])
    assert not (job.output / "model_report.json").exists()
    assert "Did you mean quantize?" in cli("convert", job.config, "--until", "quantise").output


def test_check_writes_nothing_and_config_only_opens_nothing_else(job):
    before = snapshot(job.folder)
    assert cli("check", job.config).exit_code == 0
    assert snapshot(job.folder) == before
    job.model_path.unlink()
    assert cli("check", job.config).exit_code == 2
    assert cli("check", job.config, "--config-only").exit_code == 0


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        (["min_sqnr_db=200"], "Limit missed: min_sqnr_db"),
        (["calibration_type=max", "max_percentile=0.55"], "Verdict: broken"),
    ],
)
@pytest.mark.usefixtures("unmended")
def test_a_poor_result_is_written_and_exits_3(project, settings, phrase):
    model = build("(float[4, 64] x) => (float[4, 64] y) { y = MatMul(x, w) }", w=weight(64, 64))
    job = project(model)
    result = cli("convert", job.config, *(f"--set={setting}" for setting in settings))
    assert result.exit_code == 3
    assert phrase in result.output
    assert job.quantized.exists()


def _truncate(path):
    path.write_bytes(path.read_bytes()[:1000])


def _empty(folder):
    for path in folder.iterdir():
        path.unlink()


def _unknown_operator(job):
    job.model.graph.node[2].domain = "acme"
    job.model.opset_import.add(domain="acme", version=1)
    onnx.save(job.model, job.model_path)


BAD_INPUTS = {
    "missing model": (lambda job: job.model_path.unlink(), "model.onnx", "Give the path"),
    "corrupt model": (lambda job: _truncate(job.model_path), "model.onnx", "Export the model"),
    "empty model": (lambda job: job.model_path.write_bytes(b""), "model.onnx", "Export the model"),
    "unknown operator": (_unknown_operator, "acme:Relu", "custom_op_library"),
    "quantized model": (
        lambda job: job.model_path.write_bytes(job.quantized.read_bytes()),
        "already quantized",
        "Give the float model",
    ),
    "broken YAML": (lambda job: job.config.write_text("a: [\n"), "config.yaml:2", "close brackets"),
    "empty folder": (lambda job: _empty(job.folder / "x"), "x holds no samples", "Put 20 to 100"),
    "short raw file": (
        lambda job: (job.folder / "x" / "7.bin").write_bytes(bytes(1000)),
        "7.bin holds 1,000 bytes; 1x3x16x16 as float32 needs 3,072",
        "Write it again",
    ),
    "wrong shape": (
        lambda job: np.save(job.folder / "x" / "7.npy", normal(1, 16, 16, 3)),
        "7.npy is 1x16x16x3",
        "Save it in that shape",
    ),
    "cut npy": (lambda job: _truncate(job.folder / "x" / "7.npy"), "7.npy", "numpy.save"),
    "pickle": (lambda job: np.save(job.folder / "x" / "7.npy", [{}]), "7.npy", "refused"),
    "NaN": (
        lambda job: np.save(job.folder / "x" / "7.npy", normal(1, 3, 16, 16) * np.nan),
        "7.npy holds NaN",
        "Remove or repair",
    ),
    "not pixels": (lambda job: job.configure(input_type_train="rgb"), "scale_value", "featuremap"),
    "shape": (lambda job: job.configure(input_shape="1x3x8x8"), "config.yaml:5", "?x3x16x16"),
    "input name": (lambda job: job.configure(input_name="xx"), "config.yaml:5", "Did you mean x"),
    "node name": (lambda job: job.configure(exclude="iner"), "config.yaml:5", "Did you mean inner"),
    "target": (lambda job: job.configure(target="cpus"), "config.yaml:5", "Did you mean cpu"),
    "folder": (lambda job: job.configure(working_dir="model.onnx"), "Cannot write", "Choose a"),
}


@pytest.mark.parametrize("kind", BAD_INPUTS)
def test_bad_input_exits_2_and_leaves_earlier_outputs_whole(job, kind):
    damage, cause, remedy = BAD_INPUTS[kind]
    job.convert()
    before = snapshot(job.output)
    damage(job)
    result = cli("convert", job.config)
    assert result.exit_code == 2
    assert cause in result.stderr
    assert remedy in result.stderr
    assert snapshot(job.output) == before


def test_quantize_needs_no_config(project, monkeypatch):
    model = build(
        "(float[4, 8] a, float[4, 16] b) => (float[4, 16] y) { m = MatMul(a, w) y = Add(m, b) }",
        w=weight(8, 16),
    )
    job = project(model)
    monkeypatch.chdir(job.folder)
    assert cli("quantize", "model.onnx", "-c", "b;b", "-c", "a;a").exit_code == 0
    assert json.loads((job.folder / "model_quant_report.json").read_text())["verdict"] == "good"
    assert sqnr(run(model, job.feed(99)), run("model_quant.onnx", job.feed(99))) > 30
    assert not job.output.exists()
    for arguments, remedy in [
        (["-c", "a"], '"input;DIR"'),
        (["-c", "a;a"], "'b' is left out"),
        (["-c", "a;a", "-c", "b;b", "-o", "model.onnx"], "would replace model.onnx"),
    ]:
        result = cli("quantize", "model.onnx", *arguments)
        assert result.exit_code == 2
        assert remedy in result.stderr


def test_names_stay_text_in_the_terminal(project):
    model = build("(float[4, 8] x) => (float[4, 8] y) { y = MatMul(x, w) }", w=weight(8, 8))
    model.graph.node[0].name = "[red]a[/b]\x1b[2J"
    output = cli("convert", project(model).config).output
    assert "[red]a[/b]\\x1b[2J" in output
    assert "\x1b" not in output


def test_labels_count_as_right_or_wrong_and_leave_the_verdict_to_the_scores(project):
    model = build(
        "(float[64, 32] x) => (float[64, 8] y, int64[64, 8] top) "
        "{ m = MatMul(x, w) y, top = TopK(m, k) }",
        w=weight(32, 200),
        k=[8],
    )
    job = project(model, count=8)
    report = job.convert().report
    wrong = np.mean(
        [run(model, job.feed(n))[1] != run(job.quantized, job.feed(n))[1] for n in range(8)]
    )
    assert report.outputs[1].sqnr_db == pytest.approx(-10 * np.log10(wrong))
    assert (report.outputs[1].sqnr_db < 20, report.verdict) == (True, "good")


def test_a_model_that_finds_nothing_is_unverified(project):
    model = build(
        "(float[8, 16] x) => (float[K] y) "
        "{ m = MatMul(x, w) g = Greater(m, far) f = Reshape(g, flat) y = Compress(m, f) }",
        w=weight(16, 16),
        far=1000.0,
        flat=[-1],
    )
    result = project(model).convert()
    assert result.verdict == "unverified"
    assert any("y was empty" in warning for warning in result.warnings)


def test_log_level_decides_what_the_log_holds(project):
    job = project(residual_net(), log_level="error")
    job.convert()
    assert (job.output / "model.log").read_text() == ""
    job.configure(log_level=1)
    job.convert(force=True)
    assert "inner: int8" in (job.output / "model.log").read_text()
