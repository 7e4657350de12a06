"""TVM: a library of generated kernels, through LLVM or CUDA."""

import shutil
from pathlib import Path

import onnx_ir as ir

from quantline.errors import QuantlineError
from quantline.runtime.compilers.base import Built, Recipe, import_extra, require_extra
from quantline.runtime.compilers.cpus import host_arch
from quantline.runtime.compilers.tvm.library import open_step

__all__ = ["build", "open_step", "require"]


def require(recipe: Recipe) -> None:
    require_extra("tvm", "tvm")
    if recipe.device == "cuda":
        if not shutil.which("nvcc"):
            raise QuantlineError(
                "TVM's CUDA kernels are compiled with nvcc, which is not on PATH. Install NVIDIA's "
                "CUDA Toolkit and add its bin folder to PATH, or use the back end tensorrt."
            )
    elif recipe.arch or recipe.tune:
        import_extra("tvm", "tvm")  # LLVM knows the CPUs' names
        from quantline.runtime.compilers.tvm.targets import instructions_for

        if instructions_for(recipe).family != host_arch():
            return
    if not any(map(shutil.which, ("g++", "gcc", "clang++", "cc"))):
        raise QuantlineError("TVM links its library with a C++ compiler. Install g++ or clang.")


def build(model: ir.Model, recipe: Recipe, folder: Path) -> Built:
    import_extra("tvm", "tvm")
    from quantline.runtime.compilers.tvm.building import build_library

    return build_library(model, recipe, folder)
