"""Loads and runs a compiled folder."""

import threading
from collections.abc import Mapping
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from quantline.errors import QuantlineError, did_you_mean
from quantline.files import shown
from quantline.parallel import CORES
from quantline.runtime.compilers.base import backend_named, failing_as
from quantline.runtime.compilers.manifest import (
    BENCH_FILE,
    Manifest,
    Tensor,
    damaged_files,
    read_manifest,
)
from quantline.signature import Array, Feed, fits, shape_text


class CompiledModel:
    """A compiled folder, ready to run. Calls from several threads take turns."""

    manifest: Manifest
    input_names: list[str]
    output_names: list[str]

    def __init__(self, folder: Path, manifest: Manifest, threads: int = CORES) -> None:
        self.manifest = manifest
        self.input_names = [tensor.name for tensor in manifest.inputs]
        self.output_names = [tensor.name for tensor in manifest.outputs]
        self._lock = threading.Lock()
        self._runners = [
            backend_named(step.runtime).open_step(
                folder / step.file, step, manifest.library, manifest.arch, threads
            )
            for step in manifest.steps
        ]

    def run(self, /, *arrays: object, **named: object) -> list[Array]:
        """Return the outputs in order. Give inputs in order, by name, or as one dict or list."""
        tensors = self._feed(arrays, named)
        what, remedy = f"{self.manifest.backend} cannot run the model", "Check the inputs."
        with self._lock, failing_as(what, remedy):
            for step, runner in zip(self.manifest.steps, self._runners, strict=True):
                tensors |= runner.run({name: tensors[name] for name in step.inputs})
        return [tensors[name] for name in self.output_names]

    def _feed(self, arrays: tuple[object, ...], named: dict[str, object]) -> Feed:
        names, takes = self.input_names, f"The model takes {', '.join(self.input_names)}."
        only = arrays[0] if len(arrays) == 1 else None
        if isinstance(only, Mapping) and not named:
            arrays, named = (), dict(only)
        elif isinstance(only, list | tuple):
            arrays = tuple(only)
        if len(arrays) > len(names):
            raise QuantlineError(f"{len(arrays)} arrays are too many. {takes}")
        given = dict(zip(names, arrays, strict=False))
        for name in named:
            if name not in names:
                raise QuantlineError(
                    f"There is no input {name!r}.{did_you_mean(str(name), names)} {takes}"
                )
            if name in given:
                raise QuantlineError(f"The input {name!r} is given twice. {takes}")
        given |= named
        if missing := [name for name in names if name not in given]:
            raise QuantlineError(f"The input {missing[0]!r} is missing. {takes}")
        return {spec.name: _checked(spec, given[spec.name]) for spec in self.manifest.inputs}


@cache
def _native_name(dtype: np.dtype[Any]) -> str | None:
    """Name a type in this machine's byte order. numpy takes microseconds to spell it each time."""
    return dtype.name if dtype.isnative else None


def _checked(spec: Tensor, given: object) -> Array:
    if not hasattr(given, "__array__"):
        raise QuantlineError(
            f"The input {spec.name!r} is a {type(given).__name__}. Give an array of {spec.dtype}."
        )
    array = np.asarray(given, order="C")
    if _native_name(array.dtype) != spec.dtype:
        raise QuantlineError(
            f"The input {spec.name!r} is {array.dtype}, and the model takes {spec.dtype}. "
            "Convert it first."
        )
    if spec.shape is not None and not fits(array.shape, spec.shape):
        raise QuantlineError(
            f"The input {spec.name!r} is {shape_text(array.shape)}, and the model takes "
            f"{shape_text(spec.shape)}. Reshape it, or compile the model for that shape."
        )
    return array


def thread_count(threads: int | None) -> int:
    if threads is None:
        return CORES
    if isinstance(threads, bool) or not isinstance(threads, Integral) or threads < 1:
        raise QuantlineError(f"threads is {threads!r}. Give a whole number, 1 or more.")
    return int(threads)


def load_folder(folder: Path, threads: int | None = None) -> CompiledModel:
    manifest, threads = read_manifest(folder), thread_count(threads)
    if damaged := [name for name in damaged_files(folder, manifest) if name != BENCH_FILE]:
        raise QuantlineError(
            f"{shown(folder / damaged[0])} is missing, or has changed since it was compiled. "
            "Copy the whole folder again, or compile again."
        )
    return CompiledModel(folder, manifest, threads)
