"""The report says which real tool took the file. A refusal or a loss there lowers the verdict."""

import re
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from compilers import needs_no_gpu, needs_openvino, needs_tensorrt, needs_tvm
from graphs import build, normal, residual_net, run, sqnr, weight
from other_side import run_in_openvino, tensorrt_errors
from projects import cli, write_photos

IMAGE_FORMS = [
    (train, runtime, layout)
    for train, runtime in [*(("rgb", form) for form in ("rgb", "bgr", "yuv444")), ("gray", "gray")]
    for layout in ("NCHW", "NHWC")
]


def with_tail(body, declared="float[1, 4] y"):
    return build(
        f"(float[1, 8] x) => ({declared}) {{ product = MatMul(x, w) {body} }}",
        w=weight(8, 4),
        square=np.int64([1, 2, 2]),
    )


def test_onnxruntime_is_the_check_for_a_cpu(project):
    job = project(residual_net())
    output = cli("convert", job.config).output
    report = job.read("report")
    check = report["device_check"]
    assert (check["runtime"], check["ran"], check["accepted"]) == ("onnxruntime", True, True)
    assert check["sqnr_db"] == report["outputs"][0]["worst_slice"]["sqnr_db"]
    assert "Device check: onnxruntime ran" in output
    assert report["oldest_onnxruntime"] == "1.12"


@pytest.mark.parametrize("target", ["bpu", "qnn", "ryzenai"])
def test_a_vendors_target_says_that_nobody_checked(project, target):
    job = project(residual_net(), target=target)
    assert "Device check: No parser, compiler or runtime" in cli("convert", job.config).output
    check = job.read("report")["device_check"]
    assert (check["ran"], check["accepted"], check["sqnr_db"]) == (False, None, None)
    assert "published rules" in check["reason"]


@needs_tensorrt
@needs_no_gpu
@pytest.mark.parametrize(("train", "runtime", "layout"), [*IMAGE_FORMS, ("rgb", "nv12", None)])
def test_tensorrt_parses_every_input_form_into_one_engine(project, train, runtime, layout):
    channels = 1 if train == "gray" else 3
    model = build(
        f"(float[1, {channels}, 8, 8] x) => (float[1, 4, 6, 6] y) {{ y = Conv(x, w) }}",
        w=weight(4, channels, 3, 3),
    )
    keys = {"input_type_train": train, "input_type_rt": runtime, "input_layout_rt": layout}
    job = project(model, count=0, target="tensorrt", mean_value=120, preprocess_on=True, **keys)
    write_photos(job.folder / "x", 6)
    report = job.convert().report
    assert tensorrt_errors(job.quantized) == {}
    assert (report.verdict, report.violations) == ("good", [])
    assert [path.name for path in job.output.glob("compiled/part*")] == ["part0.engine"]


@needs_tensorrt
def test_bytes_that_the_users_own_model_moves_are_cast_first(project):
    model = build(
        """(uint8[1, 8, 8, 3] x) => (float[1, 4, 6, 6] y) {
            planes = Transpose<perm = [0, 3, 1, 2]>(x) real = Cast<to = 1>(planes) y = Conv(real, w)
        }""",
        w=weight(4, 3, 3, 3),
    )
    pixels = lambda seed: {"x": np.uint8(np.abs(normal(1, 8, 8, 3, seed=seed)) * 60)}  # noqa: E731
    job = project(model, pixels, target="tensorrt")
    assert job.convert().report.violations == []
    assert (tensorrt_errors(job.quantized), job.sqnr() > 30) == ({}, True)


@needs_tensorrt
@needs_no_gpu
def test_a_node_that_tensorrt_refuses_is_named_and_lowers_the_verdict(project):
    model = with_tail("m = Reshape(product, square) y = Det(m)", "float[1] y")
    job = project(model, target="tensorrt")
    report = job.convert().report
    assert list(tensorrt_errors(job.quantized)) == report.device_check.left_out == ["y"]
    assert (report.verdict, report.device_check.ran) == ("degraded", False)
    assert "y: TensorRT's parser does not take this Det." in report.violations
    assert cli("check", job.quantized, "--target", "tensorrt").exit_code == 2


@needs_tensorrt
@needs_no_gpu
def test_a_node_that_only_the_folder_leaves_out_is_named(project):
    model = build(
        """(float[1, 8] x, int64[2] sizes) => (float[A, B] y) {
            product = MatMul(x, w) y = Reshape(product, sizes)
        }""",
        w=weight(8, 4),
    )
    job = project(
        model,
        lambda seed: {"x": normal(1, 8, seed=seed), "sizes": np.int64([2, 2])},
        target="tensorrt",
    )
    report = job.convert().report
    assert (tensorrt_errors(job.quantized), report.device_check.left_out) == ({}, [])
    assert [text.partition(":")[0] for text in report.violations] == ["y"]


@needs_openvino
def test_openvino_searches_times_and_judges_its_target(project, monkeypatch):
    from quantline.runtime.openvino import OpenVinoSession

    labels, opened = [], OpenVinoSession.__init__
    monkeypatch.setattr(
        OpenVinoSession, "__init__", lambda *given: labels.append(given[2]) or opened(*given)
    )
    job = project(residual_net(), count=8, target="openvino", effort="default", run_on_bpu="*")
    job.convert(until="quantize")
    assert "the quantized model" in labels
    report = job.convert().report
    assert (report.device_check.runtime, report.latency.runtime) == ("OpenVINO", "OpenVINO")
    assert report.latency.is_target and report.integer_mac_share > 0.99
    feeds = list(map(job.feed, range(8)))
    expected = np.stack([run(job.model, feed)[0] for feed in feeds])
    actual = np.stack([outputs[0] for outputs in run_in_openvino(job.quantized, feeds)])
    assert report.device_check.sqnr_db == pytest.approx(sqnr(expected, actual), abs=0.1)


@needs_openvino
@pytest.mark.parametrize("effort", ["fast", "default"])
def test_a_refusal_by_openvino_breaks_the_verdict_and_keeps_the_report(project, effort):
    model = with_tail("m = Reshape(product, square) y = Det(m)", "float[1] y")
    job = project(model, target="openvino", effort=effort)
    result = cli("convert", job.config)
    report = job.read("report")
    assert (result.exit_code, report["verdict"]) == (3, "broken")
    assert report["device_check"]["accepted"] is False
    assert "Det" in report["device_check"]["reason"]


@needs_openvino
def test_openvinos_own_graph_tells_integer_layers_from_those_with_8_bit_weights(project):
    model = build(
        """(float[1, 64, 64] x) => (float[1, 64, 64] y) {
            first = MatMul(x, w) biased = Add(first, b) act = Tanh(biased) y = MatMul(v, act)
        }""",
        w=weight(64, 64),
        b=normal(64),
        v=weight(64, 64, seed=1),  # a weight on the left has no integer kernel
    )
    result = project(model, target="openvino", run_on_bpu="first").convert()
    assert result.report.integer_mac_share == 0.5
    assert any("runs 1 of 2 layers in float" in warning for warning in result.warnings)


def test_without_openvino_the_report_says_that_nothing_ran(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    report = project(residual_net(), target="openvino").convert().report
    assert (report.device_check.ran, report.latency.is_target) == (False, False)
    assert "not installed" in report.device_check.reason


@needs_tvm
def test_a_loss_in_the_compiled_folder_lowers_the_verdict(project, monkeypatch):
    from quantline.runtime.compilers.tvm.library import _Library

    job = project(with_tail("y = Relu(product)"), backend="tvm")
    report = job.convert().report
    assert (report.verdict, report.device_check.runtime) == ("good", "TVM")
    exact = _Library.run
    monkeypatch.setattr(_Library, "run", lambda *given: {"y": exact(*given)["y"] * 1.2})
    report = job.convert(force=True).report
    assert report.verdict == "degraded"
    assert report.device_check.sqnr_db == pytest.approx(14, abs=0.5)  # 20 · log10(1 / 0.2)


@needs_tvm
def test_the_docs_name_the_cuda_version_that_tvm_links():
    library = Path(find_spec("tvm").origin).parent / "lib" / "libtvm_runtime_cuda.so"
    (major,) = set(re.findall(rb"libcudart\.so\.(\d+)", library.read_bytes()))
    page = Path(__file__).parents[2] / "docs" / "reference" / "tvm.md"
    assert f"needs CUDA {major.decode()}" in " ".join(page.read_text().split())
