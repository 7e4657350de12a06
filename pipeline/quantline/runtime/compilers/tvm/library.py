"""Loads and runs a library that TVM built."""

import os
import shutil
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from quantline.runtime.compilers.base import NotRunnableHere, cause_of, failing_as, import_extra
from quantline.runtime.compilers.cuda import require_gpu
from quantline.runtime.compilers.manifest import Step
from quantline.runtime.compilers.recipes import host_arch
from quantline.signature import Array, Feed


class _Library:
    def __init__(self, path: Path, step: Step, misfit: str | None) -> None:
        self._tvm, self._step, self._misfit = import_extra("tvm", "tvm"), step, misfit
        self._device = self._tvm.device(step.device)
        remedy = "Use the TVM version that manifest.json names, or compile again here."
        if step.device == "cuda":
            use_exact_math()
            remedy = f"Check that CUDA 13 is installed, with nvcc on PATH. {remedy}"
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
            failing_as(f"TVM cannot load {path.name}", remedy, NotRunnableHere),
        ):
            # A process keeps the first library that it opened under a path, and TVM unpacks an
            # archive beside it, so it gets a copy.
            module = self._tvm.runtime.load_module(str(shutil.copy(path, scratch)))
            self._machine = import_module("tvm.relax").VirtualMachine(module, self._device)

    def run(self, feed: Feed) -> dict[str, Array]:
        inputs = [self._tvm.runtime.tensor(feed[name], self._device) for name in self._step.inputs]
        names = self._step.outputs
        try:
            result = self._machine["main"](*inputs)
        except RuntimeError as error:  # whether kernels suit another GPU shows only at launch
            if not self._misfit:
                raise
            raise NotRunnableHere(
                f"TVM's kernels for {self._misfit}: {cause_of(error)} Compile for this GPU."
            ) from error
        results = [result] if len(names) == 1 else list(result)
        return {name: _as_array(item) for name, item in zip(names, results, strict=True)}


def _as_array(result: Any) -> Array:
    """Convert a result to an array. That of a Shape node is a tuple, not a tensor."""
    return np.asarray(result.numpy() if hasattr(result, "numpy") else list(result))


def use_exact_math() -> None:
    """Turn off fast math, where Pow of a negative base is NaN. TVM can do so only for nvcc."""
    if shutil.which("nvcc"):
        os.environ.update(TVM_CUDA_COMPILE_MODE="nvcc", TVM_CUDA_NVCC_NO_FAST_MATH="1")


def open_step(path: Path, step: Step, library: str, arch: str | None) -> _Library:
    here = require_gpu().arch if step.device == "cuda" else host_arch()
    if step.device == "cpu" and arch != here:
        raise NotRunnableHere(
            f"This model is for {arch}, and this machine is {here}. Load it on an {arch} machine."
        )
    return _Library(path, step, None if arch == here else f"{arch} do not run on {here}")
