"""From a config to a board's file, and what the report says of that file."""

import json
import shutil
import subprocess

import numpy as np
import onnx
import pytest

import quantline
from compilers import compiled, needs_litert, needs_vela
from generated.tflite_trial import run_tflite_trial
from graphs import build, normal, residual_net, run, sqnr, weight
from litert import float_arithmetic, interpreter, run_tflite, tflite_operators
from projects import cli, photo, random_feed, write_photos
from quantline import QuantlineError

pytestmark = needs_litert
NET = "1, 3, 16, 16"
INT8_PORTS = {"input_dtype": "int8", "output_dtype": "int8"}


def file_of(job):
    return job.output / "compiled" / "model.tflite"


def manifest_of(job):
    return json.loads((job.output / "compiled" / "manifest.json").read_text())


def fresh(job, index=0):
    """The float model's output and the .tflite file's, on new samples."""
    feeds = [job.feed(seed) for seed in range(1000, 1008)]
    actual = np.stack([run_tflite(file_of(job), feed)[index] for feed in feeds])
    return np.stack([run(job.model, feed)[index] for feed in feeds]), actual


def detector():
    """Boxes in pixels and scores in one output, as a YOLO head joins them."""
    return build(
        """(float[1, 8, 8, 8] x) => (float[1, 8, 8, 8] y) {
            c = Conv(x, w) body = Relu(c)
            offsets = Conv(body, to_boxes) boxes = Mul(offsets, pixels)
            logits = Conv(body, to_scores) scores = Sigmoid(logits)
            y = Concat<axis = 1>(boxes, scores)
        }""",
        w=weight(16, 8, 1, 1),
        to_boxes=weight(4, 16, 1, 1),
        to_scores=weight(4, 16, 1, 1, seed=1),
        pixels=100.0,
    )


def with_tail(tail):
    text = f"(float[1, 8, 6, 6] x) => (float[1, 8, 6, 6] y) {{ c = Conv(x, w) {tail} }}"
    return build(text, w=weight(8, 8, 1, 1))


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_integer_only_leaves_no_float_arithmetic(project, effort):
    job = project(residual_net(NET), target="tflite", integer_only=True, effort=effort)
    report = job.convert().report
    assert (report.verdict, report.float_nodes, report.violations) == ("good", [], [])
    assert float_arithmetic(file_of(job)) == []
    check = report.device_check
    assert (check.runtime, check.ran, check.reason) == ("LiteRT", True, None)
    assert check.sqnr_db == pytest.approx(sqnr(*fresh(job)), abs=3)
    assert report.sizes.quantized_bytes == file_of(job).stat().st_size
    (loaded,) = quantline.load(file_of(job).parent).run(job.feed(0))
    assert np.array_equal(loaded, run_tflite(file_of(job), job.feed(0))[0])


def test_the_verdict_is_that_of_the_tflite_file(project, monkeypatch):
    from quantline.export.tflite.weights import Weight

    stored = Weight.stored
    monkeypatch.setattr(
        Weight, "stored", lambda self, *rest: stored(self.rearranged(np.negative), *rest)
    )
    result = project(residual_net(NET), target="tflite").convert()
    assert (result.verdict, result.ok) == ("broken", False)
    assert result.report.device_check.onnx_sqnr_db > 20 > 10 > result.report.device_check.sqnr_db


def test_without_the_key_the_summary_counts_the_float_nodes(project):
    job = project(with_tail("y = Sin(c)"), target="tflite")
    printed = cli("convert", job.config).output
    assert job.read("report")["float_nodes"][-1] == "y"
    assert "Nodes in float" in printed and "SIN" in float_arithmetic(file_of(job))


@pytest.mark.parametrize(
    ("tail", "keys", "told"),
    [
        ("y = Hardmax(c)", {}, r"node y \(Hardmax\) cannot be written"),
        ("y = Sin(c)", {"integer_only": True}, r"node y \(Sin\) cannot run in integers"),
        ("y = Tanh(c)", {"integer_only": True, "exclude": "y"}, "excluded by 'y'"),
    ],
)
def test_a_node_that_cannot_be_written_is_refused_before_calibration(project, tail, keys, told):
    job = project(with_tail(tail), target="tflite", **keys)
    with pytest.raises(QuantlineError, match=told + r'.*output_nodes: \["c"\]'):
        job.convert()
    assert not list(job.output.glob("*statistics*"))
    job.configure(output_nodes=["c"], exclude=[])
    assert job.convert().report.device_check.ran


def test_the_back_end_onnxruntime_writes_onnx_alone(project):
    report = project(with_tail("y = Hardmax(c)"), target="tflite", backend="onnxruntime").convert()
    assert not report.report.device_check.ran and report.model_path.exists()


def test_without_litert_a_conversion_says_that_nothing_ran(project, monkeypatch):
    monkeypatch.setattr("quantline.runtime.compilers.base.find_spec", lambda name: None)
    monkeypatch.setattr("quantline.export.tflite.flatbuffer.find_spec", lambda name: None)
    job = project(with_tail("y = Hardmax(c)"), target="tflite")
    check = job.convert().report.device_check
    assert not check.ran and 'pip install ".[tflite]"' in check.reason
    job.configure(target="ethos-u")
    with pytest.raises(QuantlineError, match="is not installed"):
        job.convert()


@pytest.mark.parametrize("target", ["bpu", "qnn", "ryzenai"])
def test_other_npus_take_integer_only(project, target):
    job = project(residual_net(NET), target=target, integer_only=True)
    report = job.convert().report
    assert (report.float_nodes, report.violations, report.integer_mac_share) == ([], [], 1)
    assert set(job.precisions().values()) <= {"int8", "int16"}


def test_a_cpu_target_refuses_integer_only(project):
    with pytest.raises(QuantlineError, match="integer_only: this is for NPUs"):
        project(residual_net(NET), integer_only=True).convert()


def camera_project(project, **keys):
    job = project(residual_net(NET), count=0, cal_data_dir="photos", preprocess_on=True, **keys)
    write_photos(job.folder / "photos", 36)
    job.configure(input_layout_rt="NHWC", mean_value=[120, 100, 60], std_value=[60, 50, 40])
    job.configure(input_type_train="bgr", **INT8_PORTS)
    return job


@pytest.mark.parametrize("colours", ["bgr", "rgb"])
def test_an_image_goes_in_as_int8_pixels_with_nothing_in_front(project, colours):
    job = camera_project(project, target="tflite", input_type_rt=colours)
    assert not any("no effect" in warning for warning in job.convert().warnings)
    (port,) = manifest_of(job)["inputs"]
    grid = {"layout": "NHWC", "scale": 1, "zero_point": -128}
    assert port == {"name": "x", "dtype": "int8", "shape": [1, 16, 16, 3], **grid}
    assert not {"TRANSPOSE", "CAST", "QUANTIZE", "DEQUANTIZE"} & set(tflite_operators(file_of(job)))
    bgr = photo(99, 16, 16)[None, ..., ::-1]
    normalized = ((bgr - [120, 100, 60]) / [60, 50, 40]).transpose(0, 3, 1, 2)
    (expected,) = run(job.model, {"x": normalized.astype(np.float32)})
    pixels = bgr if colours == "bgr" else bgr[..., ::-1]
    assert sqnr(expected, run_tflite(file_of(job), {"x": pixels})[0]) > 25


def test_an_output_of_boxes_and_scores_gets_16_bits(project):
    job = project(detector(), target="tflite", integer_only=True)
    assert job.convert().verdict == "good"
    expected, actual = fresh(job)
    assert sqnr(expected[:, :, 4:], actual[:, :, 4:]) > 25
    assert float_arithmetic(file_of(job)) == []
    convolutions = [node for node in job.read("report")["nodes"] if node["op_type"] == "Conv"]
    assert {node["precision"] for node in convolutions} == {"int8"}


def test_an_int8_output_of_boxes_and_scores_is_broken_until_it_is_split(project):
    job = project(detector(), target="tflite", integer_only=True, output_dtype="int8")
    report = job.convert().report
    assert report.verdict == "broken" and "split_outputs" in report.findings[0].detail
    assert "output_dtype: int16" in report.findings[0].snippet
    job.configure(split_outputs=True)
    assert job.convert().verdict == "good"
    outputs = manifest_of(job)["outputs"]
    assert [(port["name"], port["dtype"]) for port in outputs] == [("y_0", "int8"), ("y_1", "int8")]
    feed = job.feed(1000)
    assert sqnr(run(job.model, feed)[0][:, 4:], run_tflite(file_of(job), feed)[1]) > 25
    job.configure(split_outputs=False, output_dtype="int16")
    assert job.convert().verdict == "good"
    assert manifest_of(job)["outputs"][0]["dtype"] == "int16"


@pytest.mark.parametrize("integer_only", [False, True])
def test_an_embedding_table_stays_in_8_bits(project, integer_only):
    model = build(
        """(int64[1, 6] ids) => (float[1, 6, 8] y) { e = Gather(table, ids) y = MatMul(e, w) }""",
        table=normal(4000, 32),
        w=weight(32, 8),
    )
    job = project(
        model,
        lambda seed: {"ids": np.random.default_rng(seed).integers(0, 4000, (1, 6))},
        target="tflite",
        integer_only=integer_only,
    )
    assert job.convert().report.sizes.ratio < 0.32
    assert sqnr(*fresh(job)) > 25
    assert not (integer_only and float_arithmetic(file_of(job)))


def test_dynamic_axes_are_fixed_at_a_samples_size(project):
    model = build(
        "(float[N, 8, H, W] x) => (float[N, 8, H, W] y) { y = Conv(x, w) }", w=weight(8, 8, 1, 1)
    )
    job = project(
        model, lambda seed: {"x": normal(1, 8, 4, 5 + seed % 2, seed=seed)}, target="tflite"
    )
    result = job.convert()
    assert result.report.device_check.sqnr_db > 25
    assert any("has fixed sizes" in warning for warning in result.warnings)


@needs_vela
def test_vela_puts_a_classifier_on_the_npu(project):
    job = camera_project(project, target="ethos-u", arch="ETHOS-U55-64")
    npu = job.convert().report.device_check.tflite.npu
    assert (npu.arch, npu.share, npu.cpu_operators) == ("ethos-u55-64", 1, [])
    assert npu.operators == ["ethos-u"] and npu.cycles > 0
    assert npu.memory_bytes["flash"] > 20_000 and npu.memory_bytes["SRAM"] > 16 * 16 * 3
    assert quantline.io_quantization(file_of(job).with_stem("model_vela")).inputs[0].scale == 1


@needs_vela
def test_each_operator_left_on_the_cpu_has_its_reason(project):
    model = build(
        """(float[1, 8, 6, 6] x) => (float[1, 8, 18, 18] y) {
            c = Conv(x, w) y = Resize<mode = "linear">(c, , thrice)
        }""",
        w=weight(8, 8, 1, 1),
        thrice=np.float32([1, 1, 3, 3]),
    )
    job = project(model, target="ethos-u")
    printed = " ".join(cli("convert", job.config).output.split())
    npu = job.read("report")["device_check"]["tflite"]["npu"]
    reasons = {operator["op_type"]: operator["reason"] for operator in npu["cpu_operators"]}
    assert set(reasons) == {"QUANTIZE", "RESIZE_BILINEAR", "DEQUANTIZE"} and npu["share"] < 1
    assert "input_dtype" in reasons["QUANTIZE"] and "cale" in reasons["RESIZE_BILINEAR"]
    assert "On the CPU RESIZE_BILINEAR" in printed


@needs_vela
def test_tflite_micro_runs_the_file_in_the_arena_that_is_reported(project):
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    job = camera_project(project, target="tflite")
    facts = job.convert().report.device_check.tflite
    assert facts.operators == tflite_operators(file_of(job))
    assert facts.micro.ran and facts.micro.sqnr_db > 30
    Interpreter.from_file(str(file_of(job)), arena_size=facts.micro.arena_bytes).invoke()
    with pytest.raises(RuntimeError):
        Interpreter.from_file(str(file_of(job)), arena_size=facts.micro.arena_bytes * 3 // 4)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_c_array_compiles_to_the_files_bytes(project):
    job = project(residual_net(NET), target="tflite", c_array=True)
    job.convert()
    (job.folder / "main.c").write_text(
        '#include <stdio.h>\n#include "model_data.h"\nint main(void) {\n'
        "fwrite(model_data, 1, model_data_length, stdout); return (size_t)model_data % 16; }\n"
    )
    folder, program = file_of(job).parent, job.folder / "main"
    sources = [job.folder / "main.c", folder / "model_data.c"]
    subprocess.run(["cc", "-Wall", "-Werror", "-I", folder, *sources, "-o", program], check=True)
    assert subprocess.check_output([program]) == file_of(job).read_bytes()


def test_weights_are_aligned_for_vector_loads(tmp_path):
    from ai_edge_litert.schema_py_generated import Model

    content = (compiled(tmp_path, residual_net(NET), "tflite").path / "model.tflite").read_bytes()
    model, start = Model.GetRootAs(content), np.frombuffer(content, np.uint8).ctypes.data
    assert model.Buffers(0).DataIsNone()
    buffers = (model.Buffers(index).DataAsNumpy() for index in range(1, model.BuffersLength()))
    assert {(data.ctypes.data - start) % 16 for data in buffers} == {0}


@pytest.mark.parametrize("per_channel", [False, True])
def test_onnxruntimes_own_qdq_model_compiles(tmp_path, per_channel):
    from onnxruntime import quantization

    model = detector() if per_channel else residual_net(NET)
    feeds = (random_feed(model, seed) for seed in range(16))
    reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
    onnx.save(model, tmp_path / "float.onnx")
    quantization.quantize_static(
        tmp_path / "float.onnx", tmp_path / "qdq.onnx", reader, per_channel=per_channel
    )
    assert (
        cli(
            "compile", tmp_path / "qdq.onnx", "--target", "tflite", "-o", tmp_path / "out"
        ).exit_code
        == 0
    )
    feed, path = random_feed(model, 99), tmp_path / "out" / "model.tflite"
    assert sqnr(run(tmp_path / "qdq.onnx", feed, optimize=False)[0], run_tflite(path, feed)[0]) > 30
    assert "CONV_2D" not in float_arithmetic(path)


def test_the_python_api_writes_the_file(tmp_path):
    model = residual_net(NET)
    ir = quantline.from_onnx(model)
    ir.calibrate([random_feed(model, seed) for seed in range(32)])
    ir.quantize(target="tflite", integer_only=True, effort="fast")
    assert ir.report.device_check.ran
    folder, feed = ir.compile(target="tflite", output_path=tmp_path / "out"), random_feed(model, 99)
    assert float_arithmetic(folder / "model.tflite") == []
    assert sqnr(run(model, feed)[0], quantline.load(folder).run(feed)[0]) > 25


def test_inspect_and_verify_read_a_file_with_channels_last(project):
    job = project(residual_net(NET), target="tflite", input_layout_rt="NHWC", **INT8_PORTS)
    job.convert()
    path = shutil.copy(file_of(job), job.folder / "other.tflite")
    found, (port,) = (
        json.loads(cli("inspect", path, "--json").output),
        interpreter(path).get_input_details(),
    )
    assert found["operators"] == tflite_operators(path)
    assert (found["inputs"][0]["scale"], found["inputs"][0]["zero_point"]) == port["quantization"]
    assert cli("verify", job.model_path, path, "-c", f"x;{job.folder / 'x'}").exit_code == 0
    report = json.loads((job.folder / "other_verify_report.json").read_text())
    feeds = [job.feed(seed) for seed in range(36)]
    expected = [run(job.model, feed)[0] for feed in feeds]
    actual = [run_tflite(path, {"x": feed["x"].transpose(0, 2, 3, 1)})[0] for feed in feeds]
    assert report["outputs"][0]["sqnr_db"] == pytest.approx(sqnr(expected, actual), abs=0.1)
    assert (report["verdict"], report["integer_mac_share"]) == ("good", 1)


@pytest.mark.parametrize("length", [0, 6, 200, -300])
def test_a_damaged_file_is_refused_with_the_cause(project, length):
    job = project(residual_net(NET), count=2)
    whole = (compiled(job.folder, job.model, "tflite").path / "model.tflite").read_bytes()
    (path := job.folder / "cut.tflite").write_bytes(whole[:length])
    for arguments in (("inspect",), ("verify", job.model_path, "-c", f"x;{job.folder / 'x'}")):
        result = cli(*arguments, path)
        assert result.exit_code == 2 and "is damaged" in " ".join(result.output.split())


def test_an_interpreter_that_dies_takes_only_its_own_process(tmp_path):
    model = residual_net(NET)
    loaded = quantline.load(compiled(tmp_path, model, "tflite").path)
    loaded._runners[0]._child.kill()
    with pytest.raises(QuantlineError, match="its process ended"):
        loaded.run(random_feed(model, 0))


@pytest.mark.parametrize("seed", [*range(6), 142, 191])
def test_a_random_graph_gives_a_file_as_accurate_as_its_qdq_model(tmp_path, seed):
    outcome = run_tflite_trial(seed, tmp_path)
    assert (outcome.fault, outcome.refusal) == (None, None), outcome.detail
