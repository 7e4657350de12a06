"""What `convert` compiles."""

import sys

import numpy as np
import pytest

import quantline
from compilers import agreement, needs_tvm
from graphs import residual_net, run, sqnr
from projects import cli, snapshot


def stage(result):
    return next(stage for stage in result.report.stages if stage.name == "compile")


def test_convert_compiles_once_and_repairs_a_damaged_folder(project):
    job = project(residual_net())
    result, folder = job.convert(), job.output / "compiled"
    assert [stage.name for stage in result.report.stages[-2:]] == ["verify", "compile"]
    assert not stage(result).cached
    comparison = quantline.load(folder).manifest.comparison
    assert (comparison.input, comparison.samples) == ("sample", 4)
    assert stage(job.convert()).cached
    (folder / "model.onnx").write_bytes(b"damaged")
    assert not stage(job.convert()).cached
    assert not stage(job.convert(overrides=["calibration_type=average"])).cached
    feed = job.feed(99)
    np.testing.assert_equal(quantline.load(folder).run(feed), run(job.quantized, feed))


def test_a_second_prefix_gets_a_folder_of_its_own(project):
    job = project(residual_net())
    job.convert()
    before = snapshot(job.output / "compiled")
    result = job.convert(overrides=["output_model_file_prefix=other", "exclude=inner"])
    assert snapshot(job.output / "compiled") == before
    assert any("other_compiled" in warning for warning in result.warnings)
    manifest = quantline.load(job.output / "other_compiled").manifest
    assert manifest.source == "other_quantized_model.onnx"


def test_a_target_with_no_back_end_gets_the_vendors_folder_in_place_of_an_earlier_build(project):
    job = project(residual_net(), target="bpu")
    assert "hb_mapper makertbin" in cli("convert", job.config).output
    job.convert(overrides=["target=cpu"])
    assert {path.name for path in (job.output / "compiled").iterdir()} == {
        "bench.npz",
        "manifest.json",
        "model.onnx",
    }
    job.convert(overrides=["target=qnn"])
    folder = quantline.load(job.output / "compiled")
    assert (folder.manifest.backend, folder.manifest.quantized) == ("none", True)
    assert sqnr(run(job.model, job.feed(1)), folder.run(job.feed(1))) > 25


def test_a_missing_default_back_end_only_warns(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    job = project(residual_net(), target="openvino")
    assert job.convert().ok
    assert any('pip install ".[openvino]"' in text for text in job.read("report")["warnings"])


@pytest.mark.parametrize("command", ["check", "convert"])
def test_a_missing_requested_back_end_fails_before_any_work(project, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "tvm", None)
    job = project(residual_net(), compiler_parameters={"backend": "tvm"})
    result = cli(command, job.config)
    assert result.exit_code == 2
    assert 'pip install ".[tvm]"' in result.stderr
    assert not job.optimized.exists()


def test_tuning_without_tvm_fails_before_any_work(project):
    result = cli("check", project(residual_net(), tune=5).config)
    assert result.exit_code == 2
    assert "Tuning searches the tile sizes" in result.stderr


def test_quantize_compiles_nothing(project, monkeypatch):
    job = project(residual_net())
    monkeypatch.chdir(job.folder)
    output = cli("quantize", "model.onnx", "-c", "x;x", "--effort", "fast").output
    assert "skipped; `quantline compile`" in output
    assert not list(job.folder.rglob("manifest.json"))


@needs_tvm
def test_the_config_picks_the_back_end(project):
    job = project(residual_net(), compiler_parameters={"backend": "tvm"})
    job.convert()
    assert quantline.load(job.output / "compiled").manifest.backend == "tvm"
    assert agreement(job.output / "compiled", job.quantized, job.feed(99)) > 35
