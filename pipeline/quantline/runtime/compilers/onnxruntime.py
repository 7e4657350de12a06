"""onnxruntime: a graph that is optimized ahead of time, as `.onnx` or `.ort`."""

from pathlib import Path

import onnx_ir as ir

from quantline.export.own_operators import with_own_operators
from quantline.files import shown, write_atomically
from quantline.graph.interface import has_weights_to_fold, quantized_node
from quantline.graph.io import load_model, open_model, serialize
from quantline.graph.versions import declare_least
from quantline.runtime.compilers.base import (
    Built,
    NotRunnableHere,
    Recipe,
    failing_as,
    whole_model_step,
)
from quantline.runtime.compilers.manifest import Step
from quantline.runtime.compilers.onnxruntime_calls import LIBRARY, CudaSession, save_optimized
from quantline.runtime.onnxruntime import OnnxRuntime
from quantline.runtime.protocol import Runner


def require(recipe: Recipe) -> None:
    """Do nothing: onnxruntime is always installed."""


def build(model: ir.Model, recipe: Recipe, folder: Path) -> Built:
    is_cuda, notes = recipe.device == "cuda", []
    # Fusions are for one provider, so CUDA's are left to the machine that loads the folder.
    highest = 1 if is_cuda else 2
    level = highest if recipe.opt_level is None else min(recipe.opt_level, highest)
    if recipe.target.max_opset and recipe.opt_level is None:
        level = 0  # an old runtime may lack the operators that this one fuses
    file = "model.ort" if recipe.ort_format else "model.onnx"
    with failing_as("onnxruntime cannot save the optimized model", "Try a lower opt_level."):
        content = serialize(model if is_cuda else with_own_operators(model))
        # Folding would store 8-bit weights as floats, or twice. An .ort file cannot fold later.
        folds = recipe.ort_format or not has_weights_to_fold(model)
        save_optimized(content, folder / file, level, recipe.arch == "aarch64", folds)
    if not recipe.ort_format:  # onnxruntime imports every domain that it knows
        saved = open_model(folder / file)
        declare_least(saved)
        write_atomically(folder / file, serialize(saved))
    if is_cuda and recipe.arch:
        notes.append(f"{recipe.arch} has no effect: onnxruntime picks its kernels when it loads.")
    if is_cuda and quantized_node(model):
        notes.append(
            "onnxruntime's CUDA provider computes quantized layers in float, so expect no gain in "
            "speed. For int8 kernels, use the back end tensorrt."
        )
    step = whole_model_step(model, "onnxruntime", recipe.device, file)
    if is_cuda:
        return Built(LIBRARY, [step], None, notes, parts=[load_model(folder / file)])
    return Built(LIBRARY, [step], recipe.arch, notes)


def open_step(path: Path, step: Step, library: str, arch: str | None, threads: int) -> Runner:
    if step.device == "cpu":
        return OnnxRuntime().open(path, shown(path), threads=threads)
    remedy = "It needs an NVIDIA GPU, and onnxruntime-gpu installed in place of onnxruntime."
    with failing_as("This model is for CUDA", remedy, NotRunnableHere):
        return CudaSession(path, threads)
