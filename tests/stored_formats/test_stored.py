"""Files that users keep must open in every later version. Never rewrite them to pass."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import quantline
from graphs import normal, operators, run, sqnr, stored
from projects import cli
from quantline.quantize.saved_plan import read_plan
from quantline.report.schema import Report
from quantline.runtime.compilers.manifest import read_manifest
from stored import image_config

V1 = Path(__file__).parents[1] / "data" / "stored" / "v1"
X = {"x": normal(1, 3, 8, 8, seed=99)}


def written(name):
    return json.loads((V1 / name).read_text("utf-8"))


def assert_kept(old, new):
    """`new` may have further fields."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert_kept(value, new[key])
    elif isinstance(old, list):
        for pair in zip(old, new, strict=True):
            assert_kept(*pair)
    else:
        assert new == old


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("model_plan.json", read_plan),
        ("model_report.json", lambda path: Report.model_validate_json(path.read_bytes())),
        ("compiled/manifest.json", lambda path: read_manifest(path.parent)),
    ],
)
def test_no_field_is_lost_in_reading(name, read):
    assert_kept(written(name), json.loads(read(V1 / name).model_dump_json()))


def test_the_plan_replays_after_the_clean_up_passes(project):
    job = project(onnx.load(V1 / "model.onnx"), target="arm", plan=str(V1 / "model_plan.json"))
    job.convert()
    old, new = written("model_plan.json"), job.read("plan")
    assert_kept(old["choices"], new["choices"])
    assert job.precisions() == {name: node["precision"] for name, node in old["nodes"].items()}
    assert operators(job.optimized).keys().isdisjoint({"Pad", "BatchNormalization", "Mul", "Clip"})
    assert job.sqnr() > 30


def test_the_reports_config_is_still_accepted(tmp_path):
    config = written("model_report.json")["config"]
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    result = cli("check", tmp_path / "config.yaml", "--config-only")
    assert result.exit_code == 0, result.output


def test_the_stamp_gives_the_graphs_scales():
    path = V1 / "stamped.onnx"
    model = onnx.load(path)
    first = next(node for node in model.graph.node if node.input[0] == "x")
    stamped = quantline.io_quantization(onnxruntime.InferenceSession(path))
    (x,) = stamped.inputs
    assert [x.scale, x.zero_point] == [stored(model)[name].item() for name in first.input[1:]]
    assert stamped == quantline.io_quantization(path)
    assert "Warning" not in cli("inspect", path).output


def test_the_compiled_folder_runs_and_counts_as_ours(tmp_path):
    folder = shutil.copytree(V1 / "compiled", tmp_path / "compiled")
    assert sqnr(run(V1 / "model.onnx", X)[0], quantline.load(folder).run(X)[0]) > 80
    again = cli("compile", V1 / "model.onnx", "--target", "cpu", "-o", folder, "--force")
    assert again.exit_code == 0, again.output


def test_written_samples_count_as_ours(tmp_path):
    folder = shutil.copytree(V1 / "samples", tmp_path / "samples")
    shutil.copy(V1 / "model.onnx", tmp_path)
    np.zeros(192, np.uint8).tofile(folder / "own.bin")
    result = cli("preprocess", image_config(tmp_path, 2))
    assert result.exit_code == 0, result.output
    assert {path.name for path in folder.glob("*.bin")} == {"0000_0.bin", "0001_1.bin", "own.bin"}
