"""Marks for tests that need a compiler or a GPU, and comparing a compiled folder with its model."""

import os
import shutil
from importlib.util import find_spec

import onnx
import pytest

import quantline
from graphs import run, sqnr
from quantline.api.compiling import compile_model
from quantline.runtime.compilers.cuda import find_gpu


def _needs(what, is_present):
    """CI sets the variable, so that a missing compiler fails there."""
    is_required = bool(os.environ.get("QUANTLINE_REQUIRE_COMPILERS"))
    return pytest.mark.skipif(not (is_present or is_required), reason=f"needs {what}")


needs_tvm = _needs("the tvm extra", find_spec("tvm"))
needs_openvino = _needs("the openvino extra", find_spec("openvino"))
needs_tensorrt = _needs("the tensorrt extra", find_spec("tensorrt_rtx"))
needs_litert = _needs("the tflite extra", find_spec("ai_edge_litert"))
needs_vela = _needs("the ethos-u extra", find_spec("ethosu") and find_spec("tflite_micro"))
needs_nvcc = _needs("nvcc", shutil.which("nvcc"))
needs_gpu = pytest.mark.skipif(not find_gpu(), reason="needs an NVIDIA GPU")
needs_no_gpu = pytest.mark.skipif(bool(find_gpu()), reason="is about machines with no GPU")


def for_target(target, *values):
    """A parameter that is skipped where the target cannot convert for want of its extra."""
    return pytest.param(*values, marks=[needs_vela] * (target == "ethos-u"))


def compiled(folder, model, target, **options):
    """Compiles into `folder/out`. `model` is a file, or a proto."""
    if isinstance(model, onnx.ModelProto):
        onnx.save(model, folder / "source.onnx")
        model = folder / "source.onnx"
    return compile_model(model, target, folder / "out", **options)


def agreement(folder, model, feed):
    """The worst output's SQNR, with the shapes and types checked."""
    pairs = list(
        zip(run(model, feed, optimize=False), quantline.load(folder).run(feed), strict=True)
    )
    for expected, actual in pairs:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return min(sqnr(*pair) for pair in pairs)
