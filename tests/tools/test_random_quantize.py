"""random_quantize: presets, flags and refusals."""

import json

import numpy as np
import onnx
import pytest

from converters import (
    dequantized,
    dims,
)
from graphs import normal, read_types, residual_net, run
from projects import cli
from quantline.tools.random_quantize import random_quantize


@pytest.mark.parametrize(
    ("config", "types"),
    [
        ("XINT8", ["uint8", "int8", "int8"]),
        ("A8W8", ["int8", "int8", "int32"]),
        ("a16w8", ["int16", "int8", "int32"]),
        ("S8S8_AAWS", ["int8", "int8", "int32"]),
        ("U8S8_AAWS", ["uint8", "int8", "int32"]),
        ("U16S8_AAWS", ["uint16", "int8", "int32"]),
        ("U8U8_AAWA", ["uint8", "uint8", "int32"]),
    ],
)
def test_each_preset_gives_its_types(convert, output, config, types):
    new, result = convert(random_quantize, residual_net(), config)
    assert result.verdict == "unverified"
    assert read_types(output)["inner"] == types
    scale = dequantized(new, "inner", 1)[1]
    assert scale.size == 1 and (np.log2(scale) % 1 == 0) == (config == "XINT8")


@pytest.mark.parametrize("subgraph", ["[inner], [last]", "inner:last"])
def test_random_quantize_from_the_command_line(source, output, subgraph):
    onnx.save(residual_net(), source)
    done = cli(
        *("tools", "random_quantize", "--quantized_model_path", output),
        *("--input_model_path", source, "--exclude_nodes", "y;Flatten"),
        *("--exclude_subgraphs", subgraph, "--save_as_external_data", "-m", "x:(2,3,16,16)"),
    )
    assert done.exit_code == 0 and "unverified" in done.output
    report = json.loads(output.with_name("out_report.json").read_text())
    floats = {node["name"] for node in report["nodes"] if node["precision"] == "float32"}
    assert {"inner", "sum", "last", "y"} <= floats and "stem" not in floats
    assert output.with_name("out.onnx.data").stat().st_size > output.stat().st_size
    assert dims(onnx.load(output).graph.input[0]) == [2, 3, 16, 16]
    assert run(output, {"x": normal(2, 3, 16, 16)})[0].shape == (2, 10)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config", "MX9"], "MX9 has no counterpart"),
        (["--config", "BF16"], "convert_fp32_to_bf16"),
        (["--exclude_subgraphs", "inner"], "write each as"),
    ],
)
def test_random_quantize_refuses_by_name(source, output, flags, message):
    onnx.save(residual_net(), source)
    done = cli("tools", "random_quantize", "--input_model", source, "--quant_model", output, *flags)
    assert done.exit_code == 2 and message in done.output
    assert not output.exists()
