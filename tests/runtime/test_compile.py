"""The compile command, its folder, and loading it. These need no extra."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import quantline
from compilers import agreement, compiled, needs_no_gpu
from graphs import build, normal, operators, residual_net, run, weight
from projects import cli, snapshot
from quantline import QuantlineError
from quantline.runtime.compilers import onnxruntime as backend
from quantline.runtime.compilers.folder import staging

X = {"x": normal(1, 3, 16, 16)}


@pytest.fixture
def source(tmp_path):
    onnx.save(residual_net(), tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


def compile_command(source, *options, target="cpu"):
    return cli("compile", source, "--target", target, "-o", source.parent / "out", *options)


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize(("options", "file"), [([], "model.onnx"), (["--ort"], "model.ort")])
def test_a_float_model_compiles_and_keeps_its_dynamic_batch(source, options, file):
    result, out = compile_command(source, *options), source.parent / "out"
    assert result.exit_code == 0
    assert "agrees with onnxruntime" in result.output
    assert names(out) == {"manifest.json", "bench.npz", file}
    assert (b"ORTM" in (out / file).read_bytes()[:8]) == bool(options)
    manifest = json.loads((out / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["comparison"]["ran"]) == (1, "compiled")
    assert manifest["inputs"] == [{"name": "x", "dtype": "float32", "shape": [None, 3, 16, 16]}]
    assert agreement(out, source, {"x": normal(5, 3, 16, 16)}) > 100


@pytest.mark.parametrize("target", ["cpu", "cpu-avx2", "arm"])
def test_an_int8_model_is_saved_with_integer_kernels(project, target):
    job = project(residual_net(), target=target)
    out = compiled(job.folder, job.convert(until="quantize").model_path, target).path
    assert operators(out / "model.onnx")["QLinearConv"] == 3
    np.testing.assert_array_equal(quantline.load(out).run(X)[0], run(job.quantized, X)[0])


def test_opt_level_0_fuses_nothing(tmp_path):
    for level, left in [(0, 1), (3, 0)]:
        out = compiled(tmp_path, residual_net(), "cpu", opt_level=level, force=True).path
        assert operators(out / "model.onnx")["BatchNormalization"] == left


@pytest.mark.parametrize("option", [["-s", "N:4"], ["-m", "x:(4,3,16,16)"]])
def test_flags_fix_dynamic_axes(source, option):
    assert compile_command(source, *option).exit_code == 0
    manifest = quantline.load(source.parent / "out").manifest
    assert (manifest.inputs[0].shape, manifest.outputs[0].shape) == ((4, 3, 16, 16), (4, 10))


@needs_no_gpu
def test_a_cuda_folder_never_runs_on_the_cpu(source):
    result = compile_command(source, "--backend", "onnxruntime", target="cuda")
    assert (result.exit_code, "not run on a GPU" in result.output) == (0, True)
    with pytest.raises(QuantlineError, match="onnxruntime-gpu"):
        quantline.load(source.parent / "out")


@pytest.mark.parametrize(
    ("target", "options", "phrase"),
    [
        *((target, [], "vendor's tool") for target in ("bpu", "ryzenai", "qnn")),
        ("cpu", ["--backend", "tvn"], "Did you mean tvm?"),
        ("cpu", ["--backend", "tensorrt"], "Use the target cuda or tensorrt"),
        ("cpu", ["--arch", "sm_86"], "Use the target cuda or tensorrt"),
        ("cpu", ["--arch", "z80"], "Use x86_64, aarch64"),
        ("cpu", ["--opt-level", "4"], "Use 0 to 3"),
        ("cpu", ["-m", "x:(1,3,8,8)"], "Change only the axes marked ?"),
        ("cuda", ["--backend", "openvino"], "is a GPU target"),
        ("cuda", ["--arch", "aarch64"], "such as sm_86"),
        ("llvm", ["--backend", "openvino"], "name cpu"),
        ("cpu", ["--tune", "5"], "use the target llvm"),
        ("llvm", ["--tune", "-1"], "Give a time"),
        ("llvm", ["--ort"], "for onnxruntime on a CPU"),
    ],
)
def test_bad_options_exit_2_and_write_nothing(source, target, options, phrase):
    result = compile_command(source, *options, target=target)
    assert (result.exit_code, names(source.parent)) == (2, {"net.onnx"})
    assert phrase in result.stderr


@pytest.mark.parametrize(
    ("target", "extra"), [("llvm", "tvm"), ("openvino", "openvino"), ("tensorrt", "tensorrt")]
)
def test_a_missing_extra_names_the_install_command(source, monkeypatch, target, extra):
    for module in ("tvm", "openvino", "tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, module, None)
    result = compile_command(source, target=target)
    assert result.exit_code == 2
    assert f'pip install ".[{extra}]"' in result.stderr


def test_a_model_that_breaks_the_rules_is_refused_with_the_list(project):
    model = project(residual_net()).convert(until="quantize").model_path
    result = compile_command(model, "--backend", "onnxruntime", target="tensorrt")
    assert result.exit_code == 2
    assert "breaks the rules of tensorrt" in result.stderr
    assert "uint8" in result.stderr
    assert not (model.parent / "out").exists()


def test_wrong_results_are_written_and_exit_3(source, monkeypatch):
    other = residual_net()
    other.graph.node[2].op_type = "Neg"
    save = backend.save_optimized
    monkeypatch.setattr(
        backend, "save_optimized", lambda _, *rest: save(other.SerializeToString(), *rest)
    )
    result = compile_command(source)
    assert result.exit_code == 3
    assert "The output y differs" in result.output
    assert not quantline.load(source.parent / "out").manifest.comparison.matches


def test_force_replaces_our_files_and_keeps_the_users(source):
    out = source.parent / "out"
    compile_command(source)
    (out / "docs").mkdir()
    (out / "docs" / "notes.txt").write_text("mine")
    before = snapshot(out)
    assert "--force" in compile_command(source, "--ort").stderr
    assert snapshot(out) == before
    assert compile_command(source, "--ort", "--force").exit_code == 0
    assert names(out) == {"manifest.json", "bench.npz", "model.ort", "docs"}
    assert (out / "docs" / "notes.txt").read_text() == "mine"

    (out / "model.onnx").write_text("mine too")
    before = snapshot(out)
    assert "needs its name" in compile_command(source, "--force").stderr
    assert snapshot(out) == before


@pytest.mark.parametrize("file", ["notes.txt", "manifest.json"])
def test_force_never_replaces_a_folder_of_the_users(source, file):
    out = source.parent / "out"
    out.mkdir()
    (out / file).write_text('{"format_version": 1}')
    before = snapshot(source.parent)
    assert "never replaced" in compile_command(source, "--force").stderr
    assert snapshot(source.parent) == before


def test_a_manifest_cannot_claim_files_outside_its_folder(source):
    compile_command(source)
    path = source.parent / "out" / "manifest.json"
    (source.parent / "keep.txt").write_text("mine")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"files": {"../keep.txt": ""}}))
    assert compile_command(source, "--force").exit_code == 2
    assert (source.parent / "keep.txt").exists()


def test_the_input_is_never_replaced(source):
    out = source.parent / "out"
    compile_command(source)
    before = snapshot(out)
    result = cli("compile", out / "model.onnx", "--target", "cpu", "-o", out, "--force")
    assert "would replace" in result.stderr
    assert snapshot(out) == before


def test_a_failed_build_leaves_the_earlier_one_whole(source, monkeypatch):
    def fail(model, path, *rest):
        path.write_bytes(b"half")
        raise RuntimeError("out of luck")

    compile_command(source)
    before = snapshot(source.parent)
    monkeypatch.setattr(backend, "save_optimized", fail)
    assert "out of luck" in compile_command(source, "--force").stderr
    assert snapshot(source.parent) == before


@pytest.fixture
def pair(tmp_path):
    model = build(
        "(float[N, 4] a, int64[2] self) => (float[N, 4] y, int64[2] z) "
        "{ y = MatMul(a, w) z = Neg(self) }",
        w=weight(4, 4),
    )
    return model, quantline.load(compiled(tmp_path, model, "cpu").path)


A, B = normal(3, 4), np.array([1, 2], np.int64)


def test_run_takes_inputs_in_every_form(pair):
    model, loaded = pair
    assert (loaded.input_names, loaded.output_names) == (["a", "self"], ["y", "z"])
    for outputs in (
        loaded.run(A, B),
        loaded.run([A, B]),
        loaded.run((A, B)),
        loaded.run({"self": B, "a": A}),
        loaded.run(A, self=B),
        loaded.run(self=B, a=np.asfortranarray(A)),
    ):
        np.testing.assert_equal(outputs, run(model, {"a": A, "self": B}))


@pytest.mark.parametrize(
    ("arrays", "named", "phrase"),
    [
        ([A], {}, "'self' is missing"),
        ([A, B, B], {}, "3 arrays are too many"),
        ([A, B], {"a": A}, "given twice"),
        ([A], {"selv": B}, "Did you mean self"),
        ([A.astype(float), B], {}, "is float64, and the model takes float32"),
        ([A.T, B], {}, r"is 4x3, and the model takes \?x4"),
        ([A, "text"], {}, "is a str"),
    ],
)
def test_run_explains_wrong_inputs(pair, arrays, named, phrase):
    with pytest.raises(QuantlineError, match=phrase):
        pair[1].run(*arrays, **named)


def test_load_explains_a_damaged_folder(source):
    out = source.parent / "out"
    with pytest.raises(QuantlineError, match="Give a folder that"):
        quantline.load(out)
    compile_command(source)
    (out / "model.onnx").write_bytes(b"cut")
    with pytest.raises(QuantlineError, match="has changed since"):
        quantline.load(out)
    (out / "manifest.json").write_text('{"generator": "quantline", "format_version": 2}')
    with pytest.raises(QuantlineError, match="format version 2"):
        quantline.load(out)


DIES_WHILE_BUILDING = """
import os, pathlib, sys
from quantline.runtime.compilers.folder import staging
with staging(pathlib.Path(sys.argv[1]), False, None) as aside:
    (aside / "half").touch()
    os._exit(9)
"""


@pytest.mark.parametrize("exists", [False, True])
def test_what_a_killed_build_left_is_removed(source, tmp_path, exists):
    if exists:
        (tmp_path / "out").mkdir()
    subprocess.run([sys.executable, "-c", DIES_WHILE_BUILDING, tmp_path / "out"])
    assert len(list(tmp_path.rglob("half"))) == 1
    assert compile_command(source).exit_code == 0
    assert list(tmp_path.rglob("*.partial")) == []


def test_a_running_build_is_left_alone(source, tmp_path):
    with staging(tmp_path / "other", False, None) as aside:
        (aside / "half").touch()
        assert compile_command(source).exit_code == 0
    assert (tmp_path / "other" / "half").exists()


def test_a_build_that_ends_second_needs_force_too(source, tmp_path):
    with (
        pytest.raises(QuantlineError, match="already holds"),
        staging(tmp_path / "out", False, None),
    ):
        assert compile_command(source).exit_code == 0
    assert agreement(tmp_path / "out", source, X) > 80
