"""The flags of the commands that take no config."""

import onnx
import pytest

from graphs import build, normal, residual_net
from projects import cli
from quantline.graph.io import load_model, staged_model


@pytest.fixture
def job(project, monkeypatch):
    made = project(residual_net(), count=4)
    monkeypatch.chdir(made.folder)
    return made


def quantize(*options):
    result = cli("quantize", "model.onnx", "--effort", "fast", *options)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize("folder", [".", "new/"])
def test_a_folder_as_the_output_gets_the_files(job, folder):
    quantize("-c", "x", "-o", folder)
    quantized = (job.folder / folder / "model_quant.onnx").rename("int8.onnx")
    assert cli("verify", "model.onnx", quantized, "-c", "x", "-o", folder).exit_code == 0
    assert (job.folder / folder / "int8_verify_report.json").is_file()


def test_keys_that_need_a_working_folder_say_that_they_have_no_effect(job):
    keys = {"debug_mode": "dump_calibration_data", "log_level": "debug", "working_dir": "out"}
    output = quantize("-c", "x", *(f"--set={key}={value}" for key, value in keys.items()))
    assert [key for key in keys if f"{key}: no effect" in output] == list(keys)


def test_inputs_of_one_axis_each_get_their_size(job):
    onnx.save(build("(float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }"), "model.onnx")
    quantize("-u", "-s", "N:8")
    shapes = [
        list(value.shape) for value in load_model(job.folder / "model_quant.onnx").graph.inputs
    ]
    assert shapes == [[8], [8]]


def test_tools_read_shapes_as_the_commands_do(job):
    onnx.save(residual_net("N, 3, H, W"), "model.onnx")
    result = cli("tools", "convert_fp32_to_bf16", "model.onnx", "out.onnx", "-m", "x:2x?x8x8")
    assert (result.exit_code, "on a random input" in result.output) == (0, True)


def test_a_model_is_not_saved_if_its_check_fails(job):
    onnx.save(build("(float[8] x) => (float[8] y) { y = Add(x, b) }", b=normal(8)), "old.onnx")
    before = {path: path.read_bytes() for path in job.folder.glob("*.*")}
    with (
        pytest.raises(ValueError),
        staged_model(load_model(job.model_path), job.folder / "old.onnx", True),
    ):
        raise ValueError
    assert {path: path.read_bytes() for path in job.folder.glob("*.*")} == before


@pytest.mark.parametrize("tool", ["convert_fp32_to_fp16", "random_quantize"])
def test_tools_refuse_a_folder_as_their_output(job, tool):
    result = cli("tools", tool, "model.onnx", ".")
    assert (result.exit_code, "is a folder" in result.output) == (2, True)
