"""What holds for all five converters of layout, scales and weights."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from converters import (
    INF,
    integers,
    layer,
    npu_model,
    u8,
    u16,
)
from graphs import residual_net, weight
from projects import cli, snapshot


def sample_for(tool):
    if tool == "convert_a8w8_npu_to_a8w8_cpu":
        return npu_model()
    if tool == "convert_u16u8_to_u8u8":
        weights, bias = integers(u8, 4, 4, 1, 1), np.int32([5] * 4)
        return layer("Conv", weights, 0.01, bias, 1e-6, u16(9), 1e-4, opset=21)
    model = residual_net()
    if tool == "replace_inf_weights":
        broken = weight(10, 64)
        broken[0, 0] = INF
        (tensor,) = [tensor for tensor in model.graph.initializer if tensor.name == "w4"]
        tensor.CopyFrom(numpy_helper.from_array(broken, "w4"))
    return model


TOOLS = [
    *("convert_nchw_to_nhwc", "convert_a8w8_npu_to_a8w8_cpu", "convert_u16u8_to_u8u8"),
    *("replace_inf_weights", "random_quantize"),
]


@pytest.mark.parametrize("tool", TOOLS)
def test_external_data_is_read_and_never_replaced(source, output, tool):
    model = sample_for(tool)
    onnx.save(model, source, save_as_external_data=True, location="weights", size_threshold=0)
    before = snapshot(source.parent)
    for target in (source, source.with_name("weights")):
        refused = cli("tools", tool, source, target)
        assert refused.exit_code == 2 and "replace the input" in refused.output
    done = cli("tools", tool, "--output", output, source)
    assert done.exit_code == 0, done.output
    assert {path: path.read_bytes() for path in before} == before
    source.with_name("weights").unlink()
    onnx.checker.check_model(onnx.load(output), full_check=True)


@pytest.mark.parametrize("tool", TOOLS)
def test_each_runs_as_a_module(source, output, tool):
    onnx.save(sample_for(tool), source)
    command = [sys.executable, "-m", f"quantline.tools.{tool}", source, output]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    onnx.checker.check_model(output, full_check=True)
