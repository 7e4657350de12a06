"""The compilers' calls into onnxruntime: saving graphs, inferring types, running on CUDA."""

import os
from pathlib import Path
from types import ModuleType

import onnxruntime

from quantline.signature import Array, Feed

LIBRARY: ModuleType = onnxruntime
_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_LEVELS = onnxruntime.GraphOptimizationLevel
# ORT_ENABLE_ALL is left out, as it writes layouts that fit only this CPU.
_SAVED_LEVELS = (_LEVELS.ORT_DISABLE_ALL, _LEVELS.ORT_ENABLE_BASIC, _LEVELS.ORT_ENABLE_EXTENDED)


def _quiet_options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures reach us as exceptions
    return options


def save_optimized(
    model: bytes, path: Path, level: int, for_arm: bool = False, folds: bool = True
) -> None:
    """Save the optimized graph, as `.onnx` or `.ort` according to the suffix.

    Level 0 changes nothing, 1 is the same for every provider, and 2 fuses for the CPU. Unless it
    `folds`, what is constant is left to be computed when the file is loaded.
    """
    options = _quiet_options()
    options.graph_optimization_level = _SAVED_LEVELS[level]
    options.optimized_model_filepath = os.fsencode(path)  # a name need not be UTF-8
    if for_arm:  # x86 builds would turn int8 activations into uint8, or leave their layers float
        options.add_session_config_entry("session.qdqisint8allowed", "1")
    skipped = [] if folds else ["ConstantFolding"]
    onnxruntime.InferenceSession(
        model, options, [_CPU], enable_fallback=False, disabled_optimizers=skipped
    )


def output_types(model: bytes) -> dict[str, tuple[str, list[int | str | None]]]:
    """Infer each output's type, such as `tensor(float)`, and its shape, empty if unknown."""
    options = _quiet_options()
    options.graph_optimization_level = _LEVELS.ORT_DISABLE_ALL
    outputs = onnxruntime.InferenceSession(model, options, [_CPU]).get_outputs()
    return {output.name: (output.type, output.shape) for output in outputs}


class CudaSession:
    """Runs on the CUDA provider, and raises where onnxruntime would fall back to the CPU."""

    def __init__(self, path: Path, threads: int) -> None:
        if _CUDA not in onnxruntime.get_available_providers():
            raise RuntimeError("the installed onnxruntime has no CUDA provider")
        onnxruntime.preload_dlls()  # finds CUDA and cuDNN where pip put them
        options = _quiet_options()
        options.intra_op_num_threads = threads  # for the nodes that have no CUDA kernel
        self._session = onnxruntime.InferenceSession(
            path, options, [(_CUDA, {"use_tf32": "0"}), _CPU], enable_fallback=False
        )
        if _CUDA not in self._session.get_providers():
            raise RuntimeError("the CUDA provider did not start")

    def run(self, feed: Feed) -> dict[str, Array]:
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, feed), strict=True))
