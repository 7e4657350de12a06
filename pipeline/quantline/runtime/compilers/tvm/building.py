"""From a model to TVM's library in a folder."""

from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import tvm

from quantline.errors import RuntimeRefusal
from quantline.graph.editing import constant, is_op
from quantline.runtime.compilers.base import Built, Recipe, failing_as, whole_model_step
from quantline.runtime.compilers.cpus import host_arch
from quantline.runtime.compilers.cuda import find_gpu
from quantline.runtime.compilers.shapes import make_static
from quantline.runtime.compilers.tvm import cpu, cuda
from quantline.runtime.compilers.tvm.cpu.tuning import tuned_tiles
from quantline.runtime.compilers.tvm.cuda.cubins import write_cubin
from quantline.runtime.compilers.tvm.importing import imported
from quantline.runtime.compilers.tvm.library import use_exact_math
from quantline.runtime.compilers.tvm.lowering.pipeline import Lowered, lower
from quantline.runtime.compilers.tvm.passes import compiled
from quantline.runtime.compilers.tvm.targets import cpu_target, gpu_target, instructions_for

_DEFAULT_GPU = "sm_80"


def build_library(model: ir.Model, recipe: Recipe, folder: Path) -> Built:
    notes = make_static(model, "TVM")
    with failing_as(
        "TVM cannot compile the model", "Use another back end, such as onnxruntime.", RuntimeRefusal
    ):
        # A GPU's product reads each value many times, so it computes none of them itself.
        lowered = lower(model, fuses_layer_inputs=recipe.device == "cpu")
        build = _for_cpu if recipe.device == "cpu" else _for_gpu
        file, arch, instructions = build(lowered, recipe, folder, notes)
    if count := len(lowered.float_layers):
        notes.append(
            f"TVM computes {count} quantized layer{'s' * (count > 1)} in float, such as "
            f"{lowered.float_layers[0]}. Its integer kernels take an 8-bit input with one scale, "
            "and constant 8-bit weights."
        )
    gathers = (node for node in model.graph.all_nodes() if is_op(node, "Gather"))
    if any(constant(node.inputs[1]) is None for node in gathers):
        notes.append(
            "TVM clamps Gather's indices to their range, where onnxruntime gives an error."
        )
    step = whole_model_step(model, "tvm", recipe.device, file)
    return Built(tvm, [step.model_copy(update={"cpu": instructions})], arch, notes)


def _for_cpu(
    lowered: Lowered, recipe: Recipe, folder: Path, notes: list[str]
) -> tuple[str, str, str | None]:
    """Return the library's file, its architecture and its instruction set."""
    instructions = instructions_for(recipe)
    tiles = tuned_tiles(lowered.kernels, instructions, recipe, folder, notes)
    module = imported(lowered, lambda one: cpu.write_kernel(one, instructions, tiles.get(one)))
    # An archive of objects needs no linker for the other CPU.
    file = "model.so" if instructions.family == host_arch() else "model.tar"
    compiled(module, cpu_target(instructions, recipe.opt_level)).export_library(str(folder / file))
    return file, instructions.family, instructions.name


def _for_gpu(
    lowered: Lowered, recipe: Recipe, folder: Path, notes: list[str]
) -> tuple[str, str, str | None]:
    use_exact_math()
    gpu = find_gpu()
    arch = recipe.arch or (gpu.arch if gpu else _DEFAULT_GPU)
    if not (recipe.arch or gpu):
        notes.append(f"No GPU was found, so the kernels are for {arch}. Choose another with arch.")
    if recipe.opt_level is not None:
        notes.append("opt_level has no effect on TVM's CUDA kernels.")
    module = imported(lowered, partial(cuda.write_kernel, arch=arch))
    executable: Any = compiled(module, target := gpu_target(arch))
    executable.export_library(str(folder / "model.so"))
    with target:
        write_cubin(executable.mod, arch, folder)
    return "model.so", arch, None
