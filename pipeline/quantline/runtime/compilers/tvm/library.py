"""Loads and runs a library that TVM built."""

import os
import shutil
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quantline.runtime.compilers.base import NotRunnableHere, cause_of, failing_as, import_extra
from quantline.runtime.compilers.cpus import require_runnable
from quantline.runtime.compilers.cuda import require_gpu
from quantline.runtime.compilers.manifest import Step
from quantline.runtime.compilers.tvm.workers import Workers
from quantline.signature import Array, Feed


class _Library:
    def __init__(self, path: Path, step: Step, misfit: str | None, threads: int) -> None:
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
            self._main = self._machine["main"]
        self._workers = Workers(threads) if step.device == "cpu" else None
        self._inputs: dict[str, _Input] = {}

    def run(self, feed: Feed) -> dict[str, Array]:
        inputs = [self._filled(name, feed[name]) for name in self._step.inputs]
        names = self._step.outputs
        try:
            result = (
                self._workers.call(self._main, *inputs) if self._workers else self._main(*inputs)
            )
        except RuntimeError as error:  # whether kernels suit another GPU shows only at launch
            if not self._misfit:
                raise
            raise NotRunnableHere(
                f"TVM's kernels for {self._misfit}: {cause_of(error)} Compile for this GPU."
            ) from error
        results = [result] if len(names) == 1 else list(result)
        return {name: _as_array(item) for name, item in zip(names, results, strict=True)}

    def _filled(self, name: str, array: Array) -> Any:
        """Copy an input into a tensor that is kept: kernels need 64-byte alignment."""
        kept = self._inputs.get(name)
        if kept is None or kept.shape != array.shape:
            tensor = self._tvm.runtime.tensor(array, self._device)
            self._inputs[name] = _Input(array.shape, tensor, _writable_view(tensor))
            return tensor
        if kept.view is None:
            return kept.tensor.copyfrom(array)
        kept.view[...] = array
        return kept.tensor


class _Input(NamedTuple):
    shape: tuple[int, ...]
    tensor: Any
    view: Array | None


def _view(tensor: Any) -> Array | None:
    """Return the tensor's own memory, unless it is on a GPU or of a type that numpy lacks."""
    try:
        return np.from_dlpack(tensor)
    except (BufferError, RuntimeError):
        return None


def _writable_view(tensor: Any) -> Array | None:
    view = _view(tensor)
    return view if view is not None and view.flags.writeable else None


def _as_array(result: Any) -> Array:
    """Copy a result, whose memory the next run may reuse. That of a Shape node is a tuple."""
    if not hasattr(result, "numpy"):
        return np.asarray(list(result))
    view = _view(result)
    return np.asarray(result.numpy()) if view is None else view.copy()


def use_exact_math() -> None:
    """Turn off fast math, where Pow of a negative base is NaN. TVM can do so only for nvcc."""
    if shutil.which("nvcc"):
        os.environ.update(TVM_CUDA_COMPILE_MODE="nvcc", TVM_CUDA_NVCC_NO_FAST_MATH="1")


def open_step(path: Path, step: Step, library: str, arch: str | None, threads: int) -> _Library:
    if step.device == "cpu":
        require_runnable(arch, step.cpu)
        return _Library(path, step, None, threads)
    here = require_gpu().arch
    return _Library(path, step, None if arch == here else f"{arch} do not run on {here}", threads)
