"""The commands that help to start: `init`, and `check` on a model."""

import onnx
import pytest

from graphs import build, residual_net, weight
from projects import cli, write_photos
from quantline import convert
from quantline.config.load import load_config


@pytest.mark.parametrize("data", ["x", "photos"])
def test_init_writes_a_config_that_converts(project, monkeypatch, data):
    job = project(residual_net())
    write_photos(job.folder / "photos", 4)
    monkeypatch.chdir(job.folder)
    assert cli("init", "model.onnx", "--data", data, "-o", "my configs/first.yaml").exit_code == 0
    assert convert("my configs/first.yaml", overrides=["effort=fast"]).verdict == "good"
    again = cli("init", "model.onnx", "-o", "my configs/first.yaml")
    assert (again.exit_code, "exists, and is kept" in again.output) == (2, True)


def test_init_keeps_awkward_names_as_text(tmp_path):
    model = build("(float[N, 8] a, float b) => (float[N, 8] y) { y = Add(a, b) }")
    names = ["in: #1; 'x'", "line\nbreak"]
    for value, name in zip(model.graph.input, names, strict=True):
        value.name = name
    model.graph.node[0].input[:] = names
    onnx.save(model, tmp_path / "m #1.onnx")
    assert cli("init", tmp_path / "m #1.onnx", "-o", tmp_path / "c.yaml").exit_code == 0
    config, _ = load_config(tmp_path / "c.yaml")
    assert list(config.input_parameters.input_name) == names
    assert config.model_parameters.onnx_model == tmp_path / "m #1.onnx"


def test_check_says_what_a_target_would_quantize_and_why_not(project):
    model = build(
        """(float[1, 3, 8, 8] x) => (float[1, 8, 6, 6] y) {
            conv = Conv(x, w)
            y = Erf(conv)
        }""",
        w=weight(8, 3, 3, 3),
    )
    job = project(model, count=0)
    output = " ".join(cli("check", job.model_path, "--target", "bpu").output.split())
    assert "Conv int8 has an integer kernel conv 1" in output
    assert "Erf float32 bpu has no integer kernel for Erf y 1" in output
    assert "1 of 2 nodes would be quantized" in output
    assert cli("check", job.model_path, "--target", "gpu").exit_code == 2
