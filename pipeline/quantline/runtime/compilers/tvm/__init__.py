"""TVM: a library of generated kernels, through LLVM or CUDA. They are not tuned."""

import io
import os
import shutil
import tempfile
import warnings
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import onnx_ir as ir

from quantline.errors import QuantlineError, RuntimeRefusal
from quantline.graph.editing import constant, is_op
from quantline.graph.interface import quantized_node
from quantline.runtime.compilers.base import (
    Built,
    NotRunnableHere,
    Recipe,
    cause_of,
    failing_as,
    import_extra,
    require_extra,
    whole_model_step,
)
from quantline.runtime.compilers.cuda import find_gpu, require_gpu
from quantline.runtime.compilers.manifest import Step
from quantline.runtime.compilers.cpus import host_arch
from quantline.runtime.compilers.shapes import make_static
from quantline.runtime.compilers.tvm.library import open_step, use_exact_math

__all__ = ["build", "open_step", "require"]

_DEFAULT_GPU = "sm_80"
_LAYERS = ("relax.nn.conv", "relax.matmul")


def require(recipe: Recipe) -> None:
    require_extra("tvm", "tvm")
    if recipe.device == "cuda" and not shutil.which("nvcc"):
        raise QuantlineError(
            "TVM's CUDA kernels are compiled with nvcc, which is not on PATH. Install NVIDIA's "
            "CUDA Toolkit and add its bin folder to PATH, or use the back end tensorrt."
        )
    if not _is_cross_compiled(recipe) and not any(
        map(shutil.which, ("g++", "gcc", "clang++", "cc"))
    ):
        raise QuantlineError("TVM links its library with a C++ compiler. Install g++ or clang.")


def _is_cross_compiled(recipe: Recipe) -> bool:
    return recipe.device == "cpu" and recipe.arch not in (None, host_arch())


def build(model: ir.Model, recipe: Recipe, folder: Path) -> Built:
    notes, tvm = make_static(model, "TVM"), import_extra("tvm", "tvm")
    if recipe.device == "cuda":
        use_exact_math()
    arch, options = _target(recipe, notes)
    # An archive of objects needs no linker for the other CPU.
    file = "model.tar" if _is_cross_compiled(recipe) else "model.so"
    with failing_as(
        "TVM cannot compile the model", "Use another back end, such as onnxruntime.", RuntimeRefusal
    ):
        target, module = tvm.target.Target(options), _imported(model)
        if quantized_node(model) and _has_float_layers(tvm, module):
            notes.append(
                "TVM computes quantized convolutions and matrix products in float: the results "
                "are the quantized model's, but expect no gain in speed."
            )
        executable = tvm.compile(module, target=target)
        executable.export_library(str(folder / file))
    gathers = (node for node in model.graph.all_nodes() if is_op(node, "Gather"))
    if any(constant(node.inputs[1]) is None for node in gathers):
        notes.append("TVM does not check Gather's indices: one out of range can crash the process.")
    if recipe.device == "cuda":
        with target:
            _write_cubin(executable.mod, arch, folder)
    return Built(tvm, [whole_model_step(model, "tvm", recipe.device, file)], arch, notes)


def _target(recipe: Recipe, notes: list[str]) -> tuple[str, dict[str, object]]:
    host: dict[str, object] = {"kind": "llvm"}
    if recipe.device == "cpu":
        if recipe.opt_level is not None:
            host["opt-level"] = recipe.opt_level
        if _is_cross_compiled(recipe):
            host["mtriple"] = f"{recipe.arch}-linux-gnu"
        return recipe.arch or host_arch(), host
    gpu = find_gpu()
    arch = recipe.arch or (gpu.arch if gpu else _DEFAULT_GPU)
    if not (recipe.arch or gpu):
        notes.append(f"No GPU was found, so the kernels are for {arch}. Choose another with arch.")
    if recipe.opt_level is not None:
        notes.append("opt_level has no effect on TVM's CUDA kernels.")
    return arch, {"kind": "cuda", "arch": arch, "host": host}


def _imported(model: ir.Model) -> Any:
    for node in model.graph:
        # The importer knows only the `value` attribute, and folding leaves others at the outputs.
        if is_op(node, "Constant") and (value := ir.convenience.get_const_tensor(node.outputs[0])):
            node.attributes.clear()
            node.attributes.add(ir.AttrTensor("value", value))
    # It warns of each name that it respells, and prints whole tensors when it fails.
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        return import_module("tvm.relax.frontend.onnx").from_onnx(ir.to_proto(model))


def _has_float_layers(tvm: ModuleType, module: Any) -> bool:
    types = []

    def visit(expression: Any) -> None:
        if getattr(getattr(expression, "op", None), "name", "").startswith(_LAYERS):
            types.append(str(expression.args[0].ty.dtype))

    tvm.relax.analysis.post_order_visit(module["main"], visit)
    return any("float" in dtype for dtype in types)


def _write_cubin(module: Any, arch: str, folder: Path) -> None:
    """Compile the kernels with nvcc as a check: built with no GPU, a library holds source."""
    pending, sources = [module], []
    while pending:
        module = pending.pop()
        pending.extend(module.imports)
        if module.kind == "cuda":
            sources.append(module.inspect_source("cuda"))
    compile_cuda = import_module("tvm.support.nvcc").compile_cuda
    remedy = "Choose an architecture that `nvcc --list-gpu-code` names."
    for index, source in enumerate(sources):
        try:
            cubin = compile_cuda(source, target_format="cubin", arch=arch, compiler="nvcc")
        except RuntimeError as error:  # its text starts with the whole source
            cause = cause_of(str(error).rpartition("Compilation error:")[2])
            raise QuantlineError(f"nvcc cannot compile for {arch}: {cause} {remedy}") from error
        (folder / f"kernels{index or ''}.cubin").write_bytes(cubin)
