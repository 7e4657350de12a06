"""Real builds with TVM and OpenVINO, and what all back ends must take."""

import subprocess
import sys
import tarfile
from importlib import import_module
from unittest import mock

import numpy as np
import onnxruntime
import pytest

import quantline
from compilers import (
    agreement,
    compiled,
    needs_gpu,
    needs_no_gpu,
    needs_nvcc,
    needs_openvino,
    needs_tensorrt,
    needs_tvm,
)
from graphs import build, normal, residual_net, weight
from projects import write_photos
from quantline import QuantlineError
from quantline.runtime.compilers.cpus import host_arch
from quantline.runtime.compilers.manifest import read_manifest

X = {"x": normal(1, 3, 16, 16)}
ELF_AARCH64, ELF_CUDA = 183, 190
ON_THIS_CPU = [
    pytest.param("cpu", "onnxruntime"),
    pytest.param("cpu", "tvm", marks=needs_tvm),
    pytest.param("openvino", "openvino", marks=needs_openvino),
]


def int8_model(project, target, **keys):
    return project(residual_net(), target=target, **keys).convert(until="quantize").model_path


def rms_norm():
    return build(
        """(float[1, 3, 16, 16] x) => (float[1, 3, 16, 16] y) {
            square = Pow(x, two)
            mean = ReduceMean<axes = [-1]>(square)
            root = Sqrt(mean)
            y = Div(x, root)
        }""",
        two=2.0,
    )


def elf_machine(content):
    assert content[:4] == b"\x7fELF"
    return int.from_bytes(content[18:20], "little")


@pytest.mark.parametrize(("target", "backend"), ON_THIS_CPU)
def test_float_and_int8_models_run_and_match(project, tmp_path, target, backend):
    assert compiled(tmp_path, residual_net(), target, backend=backend).ok
    assert agreement(tmp_path / "out", residual_net(), X) > 100
    # Into the same folder, so that a library which stayed loaded would show.
    model = int8_model(project, target)
    result = compiled(tmp_path, model, target, backend=backend, force=True)
    assert agreement(result.path, model, X) > 40
    assert agreement(result.path, residual_net(), X) < 70
    assert not any("in float" in note for note in result.notes)


@pytest.mark.parametrize(("target", "backend"), ON_THIS_CPU)
def test_several_inputs_and_outputs_keep_their_order(tmp_path, target, backend):
    model = build(
        """(float[2, 4] b, float[1] unused, int64[3] "0/ids", float[2, 4] a)
           => (float[3, 4] z, float[2, 4] y, int64[2] top, int64[2] size, float total) {
            y = Sub(a, b)
            z = Gather(table, "0/ids")
            top = ArgMax<axis = 1, keepdims = 0>(y)
            size = Shape(y)
            total = ReduceSum<keepdims = 0>(y)
        }""",
        table=weight(9, 4),
    )
    feed = {"a": normal(2, 4), "b": normal(2, 4, seed=1), "unused": normal(1)}
    feed["0/ids"] = np.array([8, 0, 3], np.int64)
    result = compiled(tmp_path, model, target, backend=backend)
    assert agreement(result.path, model, feed) > 100
    assert any("Gather's indices" in note for note in result.notes) == (backend == "tvm")


@pytest.mark.parametrize(("target", "backend"), ON_THIS_CPU)
def test_integer_inputs_and_outputs(project, tmp_path, target, backend):
    model = int8_model(project, target, input_dtype="uint8", output_dtype="int8")
    feed = {"x": np.random.default_rng(0).integers(64, 192, (1, 3, 16, 16), np.uint8)}
    assert agreement(compiled(tmp_path, model, target, backend=backend).path, model, feed) > 35


@pytest.mark.parametrize(
    ("target", "backend"),
    [*ON_THIS_CPU, pytest.param("tensorrt", "tensorrt", marks=needs_tensorrt)],
)
def test_an_nv12_input(project, tmp_path, target, backend):
    write_photos(tmp_path / "photos", 20)
    job = project(
        residual_net("1, 3, 16, 16"),
        count=0,
        target=target,
        cal_data_dir="photos",
        preprocess_on=True,
        input_type_train="rgb",
        input_type_rt="nv12",
        scale_value=0.01,
        compiler_parameters={"backend": backend},
    )
    job.convert()
    manifest = read_manifest(job.output / "compiled")
    assert (manifest.inputs[0].dtype, manifest.comparison.input) == ("uint8", "sample")
    assert manifest.comparison.sqnr_db["y"] > 35


@needs_tvm
def test_tvm_fixes_a_batch_and_asks_for_other_sizes(tmp_path):
    model = build("(float[N, T] x) => (float[N, T] y) { y = Softmax(x) }")
    with pytest.raises(QuantlineError, match=r"'x' is \?x\?\. Fix them with input_shape"):
        compiled(tmp_path, model, "llvm")
    result = compiled(tmp_path, model, "llvm", shapes={"x": (None, 7)}, opt_level=1)
    assert "fixed at 1" in result.notes[0]
    assert agreement(result.path, model, {"x": normal(1, 7)}) > 100


@needs_tvm
def test_tvm_names_an_operator_that_it_lacks(tmp_path):
    model = build("(float[2, 3, 3] x) => (float[2] y) { y = Det(x) }")
    with pytest.raises(QuantlineError, match=r"Det.*another back end"):
        compiled(tmp_path, model, "llvm")


@needs_tvm
@pytest.mark.skipif(host_arch() == "aarch64", reason="is about cross-compiling")
def test_tvm_cross_compiles_for_arm(project, tmp_path):
    result = compiled(tmp_path, int8_model(project, "arm"), "arm", backend="tvm")
    with tarfile.open(result.path / "model.tar") as archive:
        objects = [archive.extractfile(item).read() for item in archive if item.isfile()]
    assert set(map(elf_machine, objects)) == {ELF_AARCH64}
    assert result.check == "not run here"
    with pytest.raises(QuantlineError, match="for aarch64"):
        quantline.load(result.path)


@needs_tvm
@needs_nvcc
@needs_no_gpu
@pytest.mark.parametrize("is_int8", [False, True])
def test_tvm_makes_a_cubin_for_the_architecture(project, tmp_path, is_int8):
    model = int8_model(project, "cuda") if is_int8 else residual_net()
    result = compiled(tmp_path, model, "cuda", arch="sm_90")
    cubin = (result.path / "kernels.cubin").read_bytes()
    assert (elf_machine(cubin), b"sm_90" in cubin) == (ELF_CUDA, True)
    assert ("mma.sync" in (result.path / "kernels.cu").read_text()) == is_int8
    with pytest.raises(QuantlineError, match="no NVIDIA GPU"):
        quantline.load(result.path)


@needs_tvm
@needs_nvcc
def test_nvcc_explains_an_architecture_that_it_lacks(tmp_path):
    model = build("(float[4] x) => (float[4] y) { y = Relu(x) }")
    with pytest.raises(QuantlineError, match=r"sm_20: nvcc fatal.*--list-gpu-code"):
        compiled(tmp_path, model, "cuda", arch="sm_20")


@needs_tvm
@needs_nvcc
def test_tvm_compiles_cuda_without_fast_math(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_CUDA_COMPILE_MODE", "nvrtc")
    monkeypatch.setenv("TVM_CUDA_NVCC_NO_FAST_MATH", "")
    with mock.patch("subprocess.Popen", wraps=subprocess.Popen) as started:
        compiled(tmp_path, rms_norm(), "cuda")
        tvm = import_module("tvm")
        with tvm.target.Target({"kind": "cuda", "arch": "sm_80"}):  # what loading calls
            tvm.get_global_func("tvm_callback_cuda_compile")("__global__ void empty() {}")
    words = {word for call in started.call_args_list for word in call.args[0]}
    assert {"--cubin", "--fatbin"} <= words
    assert "--use_fast_math" not in words


@needs_tvm
@needs_nvcc
def test_a_cuda_library_that_does_not_load_names_the_toolkit(tmp_path, monkeypatch):
    out = compiled(tmp_path, rms_norm(), "cuda").path
    monkeypatch.setattr("quantline.runtime.compilers.tvm.library.require_gpu", mock.Mock())
    monkeypatch.setattr("tvm.runtime.load_module", mock.Mock(side_effect=RuntimeError("no loader")))
    with pytest.raises(QuantlineError, match=r"no loader\. Check that CUDA 13 .* nvcc"):
        quantline.load(out)


@needs_tvm
def test_tvm_for_cuda_asks_for_nvcc(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(QuantlineError, match="CUDA Toolkit"):
        compiled(tmp_path, residual_net(), "cuda")


@needs_openvino
def test_openvino_keeps_axes_dynamic(tmp_path):
    out = compiled(tmp_path, residual_net(), "openvino").path
    assert agreement(out, residual_net(), {"x": normal(3, 3, 16, 16)}) > 100


@needs_openvino
def test_openvino_refuses_16_bit_activations(project, tmp_path):
    model = int8_model(project, "cpu", activation_dtype="int16")
    with pytest.raises(QuantlineError, match="wrong results for 16-bit"):
        compiled(tmp_path, model, "cpu", backend="openvino")


@needs_openvino
def test_openvino_is_imported_without_its_telemetry(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('telemetry was imported')")
    code = (
        "from quantline.runtime.compilers.openvino import *; print(import_openvino().convert_model)"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert b"convert_model" in result.stdout, result.stderr


@needs_gpu
@pytest.mark.parametrize("is_int8", [False, True])
@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("tvm", marks=[needs_tvm, needs_nvcc]),
        pytest.param(
            "onnxruntime",
            marks=pytest.mark.skipif(
                "CUDAExecutionProvider" not in onnxruntime.get_available_providers(),
                reason="needs onnxruntime-gpu",
            ),
        ),
    ],
)
def test_cuda_folders_run_on_a_gpu(project, tmp_path, backend, is_int8):
    model = int8_model(project, "cuda") if is_int8 else residual_net()
    assert agreement(compiled(tmp_path, model, "cuda", backend=backend).path, model, X) > 35


@needs_gpu
@needs_tvm
@needs_nvcc
def test_powers_of_negative_values_on_a_gpu(tmp_path):
    assert agreement(compiled(tmp_path, rms_norm(), "cuda").path, rms_norm(), X) > 100
