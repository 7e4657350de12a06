"""The timing beside every folder, and `quantline bench`. The clock moves only as a test says."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from compilers import compiled, needs_litert, needs_openvino
from graphs import build, normal, residual_net, run, sqnr, weight
from projects import Project, cli
from quantline.runtime import wall_timing
from quantline.runtime.compilers.bench_file import read_bench_file
from quantline.runtime.compilers.loading import CompiledModel
from quantline.runtime.onnxruntime import OnnxSession

V1 = Path(__file__).parents[1] / "data" / "stored" / "v1"


class Costs:
    """The milliseconds of a run of the folder, the float model, or the quantized ONNX model."""

    def __init__(self):
        self.now, self.folder, self.float, self.quantized = 0.0, lambda: 40, 80, 80

    def spend(self, milliseconds):
        self.now += milliseconds / 1000


@pytest.fixture
def costs(monkeypatch):
    costs, run_folder, run_session = Costs(), CompiledModel.run, OnnxSession.run

    def folder(self, *arrays):
        start, results = costs.now, run_folder(self, *arrays)
        costs.now = start + costs.folder() / 1000
        return results

    def session(self, *given):
        costs.spend(costs.float if self._label == "the float model" else costs.quantized)
        return run_session(self, *given)

    monkeypatch.setattr(CompiledModel, "run", folder)
    monkeypatch.setattr(OnnxSession, "run", session)
    monkeypatch.setattr(wall_timing, "clock", lambda: costs.now)
    monkeypatch.setattr(wall_timing, "wait_until_idle", lambda: None)
    monkeypatch.setattr(wall_timing, "NOTICEABLE_MS", 0.2)
    return costs


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = Project(tmp_path_factory.mktemp("job"), residual_net(), target="cpu-avx2")
    job.convert()
    return job


@pytest.fixture
def folder(job, tmp_path):
    return shutil.copytree(job.output / "compiled", tmp_path / "elsewhere")


def compile_command(model, tmp_path, *options, target="cpu"):
    result = cli("compile", model, "--target", target, "-o", tmp_path / "out", *options)
    assert result.exit_code == 0, result.output
    return result.output, json.loads((tmp_path / "out" / "manifest.json").read_text())


def bench(*arguments, status=0):
    result = cli("bench", *arguments, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def test_compile_records_and_prints_both_latencies(job, tmp_path, costs):
    output, manifest = compile_command(job.quantized, tmp_path)
    found = manifest["comparison"]
    assert (found["latency_ms"], found["float_latency_ms"], found["samples"]) == (40, 80, 4)
    assert f"80.0 ms for the float model in onnxruntime on {found['threads']} thread" in output
    assert "Speed: 40.0 ms" in output
    assert "Warning" not in output


def test_convert_warns_of_a_slower_folder_and_names_the_faster_choice(project, costs):
    costs.folder, job = lambda: 240, project(residual_net())
    output = cli("convert", job.config).output
    assert "240.0 ms, against 80.0 ms" in output
    (warning,) = (text for text in job.read("report")["warnings"] if "slower" in text)
    assert "3.0 times as long. The faster choice is the float model" in warning


@needs_openvino
@pytest.mark.parametrize(("quantized_ms", "choice"), [(20, "this quantized"), (99, "the float")])
def test_the_quantized_model_is_named_only_if_it_is_faster(
    job, tmp_path, costs, quantized_ms, choice
):
    costs.folder, costs.quantized = lambda: 240, quantized_ms
    output, _ = compile_command(job.quantized, tmp_path, "--backend", "openvino")
    assert f"The faster choice is {choice} model" in output
    assert f"which takes {min(quantized_ms, 80)}.0 ms" in output


@pytest.mark.parametrize(
    ("own", "other"),
    [
        pytest.param(lambda costs: 84, 80, id="within the noise"),
        pytest.param(lambda costs: 0.15, 0.05, id="the cost of a call"),
        pytest.param(lambda costs: 200 if costs.now < 3.2 else 70, 80, id="a busy moment"),
    ],
)
def test_noise_gives_no_warning(job, tmp_path, costs, own, other):
    costs.folder, costs.float = lambda: own(costs), other
    assert compile_command(job.quantized, tmp_path)[1]["notes"] == []


def test_the_float_model_in_onnxruntime_is_never_told_to_become_itself(job, tmp_path, costs):
    costs.folder = lambda: 240
    assert compile_command(job.model_path, tmp_path)[1]["notes"] == []


@needs_litert
def test_a_folder_for_other_hardware_is_judged_only_by_bench(job, tmp_path, costs):
    costs.folder = lambda: 240
    output, _ = compile_command(job.model_path, tmp_path, target="tflite")
    assert "which says nothing about tflite" in output
    assert "slower" not in output
    found = bench(tmp_path / "out")
    assert (found["matches"], "slower" in found["warnings"][0]) == (True, True)


def test_only_the_manifest_depends_on_the_timing(job, tmp_path, costs):
    files = compile_command(job.quantized, tmp_path)[1]["files"]
    costs.folder = lambda: 240
    assert compile_command(job.quantized, tmp_path, "--force")[1]["files"] == files


def test_the_check_sees_an_error_in_a_later_sample(job, tmp_path, monkeypatch):
    factors, run_folder = iter([1, 1, 1, -1]), CompiledModel.run

    def spoiled(self, feed):
        return [next(factors, 1) * run_folder(self, feed)[0]]

    monkeypatch.setattr(CompiledModel, "run", spoiled)
    assert not compiled(tmp_path, job.model_path, "cpu").ok


def test_bench_needs_only_the_folder(folder, costs):
    output = cli("bench", folder, "--threads", 3).output
    assert "40.0 ms, against 80.0 ms for the float model in onnxruntime on 3 threads" in output
    assert "dB on 4 random inputs" in output
    assert "Warning" not in output


def test_bench_exits_3_where_the_folder_gives_wrong_results(tmp_path, monkeypatch):
    wide = build("(float[1, 8] x) => (float[1, 4000] y) { y = MatMul(x, w) }", w=weight(8, 4000))
    folder, run_folder = compiled(tmp_path, wide, "cpu").path, CompiledModel.run
    assert bench(folder)["sqnr_db"]["y"] > 100
    halved = (np.arange(4000) < 2000).astype(np.float32)
    monkeypatch.setattr(CompiledModel, "run", lambda *given: [run_folder(*given)[0] * halved])
    assert bench(folder, status=3)["sqnr_db"]["y"] == pytest.approx(3, abs=1)


def test_the_bench_file_holds_no_weights_and_no_sample(project):
    model = build("(float[1, 512] x) => (float[1, 512] y) { y = MatMul(x, w) }", w=weight(512, 512))
    job = project(model, count=4, target="cpu-avx2")
    job.convert()
    folder = job.output / "compiled"
    assert (folder / "bench.npz").stat().st_size < job.quantized.stat().st_size / 10
    stored = read_bench_file(folder)
    (drawn,) = (v.const_value.numpy() for v in stored.float_model.graph.initializers.values())
    assert (drawn.shape, drawn.dtype) == ((512, 512), np.float32)
    assert drawn.std() == pytest.approx(weight(512, 512).std(), rel=0.05)
    assert all(sqnr(job.feed(n)["x"], feed["x"]) < 0 for n in range(4) for feed in stored.feeds)


def test_bench_compares_with_the_users_model_on_the_users_samples(job, folder, tmp_path):
    (tmp_path / "data").mkdir()
    feeds = [job.feed(seed) for seed in range(100, 105)]
    for number, feed in enumerate(feeds):
        np.save(tmp_path / "data" / f"{number}.npy", feed["x"])
    found = bench(folder, "--model", job.model_path, "--data", tmp_path / "data")
    expected = sqnr(*([run(model, f) for f in feeds] for model in (job.model, job.quantized)))
    assert (found["input"], found["samples"]) == ("sample", 5)
    assert found["sqnr_db"]["y"] == pytest.approx(expected, abs=0.1)
    assert bench(folder, "--model", job.model_path)["sqnr_db"] == bench(folder)["sqnr_db"]


def test_an_old_folder_is_timed_and_says_what_it_lacks(costs):
    found = bench(V1 / "compiled")
    assert (found["latency_ms"], found["float_latency_ms"], found["matches"]) == (40, None, None)
    assert "Give the float model with --model" in found["warnings"][0]
    found = bench(V1 / "compiled", "--model", V1 / "model.onnx")
    assert (found["float_latency_ms"], found["matches"], found["warnings"]) == (80, True, [])


def test_the_bench_file_may_be_deleted_but_not_changed(folder):
    (folder / "bench.npz").write_bytes(b"cut")
    assert "has changed since" in cli("bench", folder).stderr
    (folder / "bench.npz").unlink()
    assert "has no bench.npz" in bench(folder)["warnings"][0]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--threads", 0], "1 or more"),
        (["--data", V1 / "samples"], "Add --model"),
        (["--model", V1 / "model.onnx"], "differ in the name, type or shape of 'x'"),
        (["--model", V1 / "absent.onnx"], "Cannot read the model"),
    ],
)
def test_bad_options_exit_2(folder, options, phrase):
    result = cli("bench", folder, *options)
    assert (result.exit_code, phrase in result.stderr) == (2, True), result.output


def test_a_vendors_folder_is_not_timed(job, folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"backend": "none"}))
    assert "Time that tool's result on the device" in cli("bench", folder).stderr


def test_a_model_with_no_float_form_says_how_to_compare(job, tmp_path):
    class Samples(quantization.CalibrationDataReader):
        feeds = iter([{"x": normal(1, 8)}])

        def get_next(self):
            return next(self.feeds, None)

    model = build("(float[1, 8] x) => (float[1, 8] y) { y = MatMul(x, w) }", w=weight(8, 8))
    paths = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    onnx.save(model, paths[0])
    quantization.quantize_static(*paths, Samples(), quant_format=quantization.QuantFormat.QOperator)
    output, manifest = compile_command(paths[1], tmp_path)
    assert manifest["comparison"]["float_latency_ms"] is None
    assert "give yours to `quantline bench` with --model" in output
    assert bench(tmp_path / "out", "--model", paths[0])["float_latency_ms"] > 0
