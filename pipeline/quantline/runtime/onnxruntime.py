"""Running models in stock onnxruntime."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import onnx
import onnxruntime

from quantline.errors import QuantlineError
from quantline.parallel import CORES, WORKERS
from quantline.signature import Array, Detached, Feed

VERSION: str = onnxruntime.__version__
QUANTIZED = "the quantized model"  # as a label: failing to load or run it is our bug
_SAVED_WEIGHTS_KEY = "session.optimized_model_external_initializers_file_name"
_CUDA = "CUDAExecutionProvider"
_LEVELS = onnxruntime.GraphOptimizationLevel


class RuntimeRefusal(QuantlineError):
    """onnxruntime would not load or run a model."""


_libraries: list[Path] = []


@contextmanager
def operator_libraries(paths: Sequence[Path]) -> Iterator[None]:
    """Every session that the block opens, on any thread, knows these libraries' operators."""
    for path in paths:
        try:
            onnxruntime.SessionOptions().register_custom_ops_library(str(path))
        except Exception as error:
            raise QuantlineError(
                f"custom_op_library: cannot load {path}: {_cause(error)} "
                "Give a library of custom operators that was built for onnxruntime."
            ) from error
    _libraries.extend(paths)
    try:
        yield
    finally:
        for path in paths:
            _libraries.remove(path)


class Runner(Protocol):
    def run(self, feed: Feed) -> dict[str, Array]: ...


class Session:
    """By default it takes one worker's share of the cores; `run` may be called from any thread.

    `label` names the model in errors. With `save_fused`, the graph is written there as it stands
    after operator fusion.
    """

    def __init__(
        self,
        model: bytes | Path | Detached,
        label: str,
        *,
        threads: int | None = None,
        optimize: bool = True,
        pool_memory: bool = True,
        save_fused: Path | None = None,
        profile_in: Path | None = None,
        cuda: bool = False,
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or CORES // WORKERS
        options.log_severity_level = 4  # failures reach us as exceptions
        options.enable_cpu_mem_arena = options.enable_mem_pattern = pool_memory
        if profile_in:
            options.enable_profiling = True
            options.profile_file_prefix = str(profile_in / "profile")
        if not optimize:
            options.graph_optimization_level = _LEVELS.ORT_DISABLE_ALL
        if save_fused:
            options.graph_optimization_level = _LEVELS.ORT_ENABLE_EXTENDED
            options.optimized_model_filepath = str(save_fused)
            options.add_session_config_entry(_SAVED_WEIGHTS_KEY, f"{save_fused.name}.data")
        for library in dict.fromkeys(_libraries):
            options.register_custom_ops_library(str(library))
        self._fed: Feed = {}
        if isinstance(model, Detached):
            model = self._share_weights(model, options)
        providers: list[object] = ["CPUExecutionProvider"]
        if cuda and _CUDA in onnxruntime.get_available_providers():
            providers.insert(0, (_CUDA, {"use_tf32": "0"}))  # ranges should be those of float32
        self.label = label
        self._failure = RuntimeError if label == QUANTIZED else RuntimeRefusal
        try:
            self._session = onnxruntime.InferenceSession(model, options, providers)
        except Exception as error:  # onnxruntime's exceptions share no base class
            remedy = (
                " Export the model again, with standard operators and an opset that it supports."
            )
            if unknown := re.search(r"(\S+)\(-1\) is not a registered function/op", str(error)):
                raise self._failure(
                    f"{label} has the operator {unknown[1]}, which onnxruntime does not know. Give "
                    "the library that defines it as custom_op_library, or export without it."
                ) from error
            raise self._failure(
                f"onnxruntime {VERSION} cannot load {label}: {_cause(error)}"
                + remedy * (label != QUANTIZED)
            ) from error
        self._session._model_bytes = None  # a copy of the weights, kept only to switch providers
        self.on_cuda: bool = _CUDA in self._session.get_providers()  # it falls back by itself
        self.input_names: list[str] = [
            value.name for value in self._session.get_inputs() if value.name not in self._fed
        ]
        self.output_names: list[str] = [output.name for output in self._session.get_outputs()]

    def run(self, feed: Feed, outputs: Sequence[str] | None = None) -> dict[str, Array]:
        names = self.output_names if outputs is None else list(outputs)
        try:
            return (
                dict(zip(names, self._session.run(names, feed | self._fed), strict=True))
                if names
                else {}
            )
        except Exception as error:
            raise self._failure(
                f"onnxruntime cannot run {self.label}: {_cause(error)} "
                "Check that the samples and input_shape are what the model was built for."
            ) from error

    def _share_weights(self, model: Detached, options: onnxruntime.SessionOptions) -> bytes:
        """onnxruntime copies initializers while it loads, so float weights are fed as inputs.
        Integer ones stay constant, as their kernels need."""
        proto = onnx.load_model_from_string(model.graph)
        self._fed = {n: weight for n, weight in model.weights.items() if weight.dtype.kind == "f"}
        constant = [tensor for tensor in proto.graph.initializer if tensor.name not in self._fed]
        listed = {value.name for value in proto.graph.input}
        proto.graph.input.extend(
            onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            for tensor in proto.graph.initializer
            if tensor.name in self._fed and tensor.name not in listed
        )
        del proto.graph.initializer[:]
        proto.graph.initializer.extend(constant)
        names = [name for name in model.weights if name not in self._fed]
        self._integers = [onnxruntime.OrtValue.ortvalue_from_numpy(model.weights[n]) for n in names]
        if names:
            options.add_external_initializers(names, self._integers)
        return bytes(proto.SerializeToString())

    def end_profile(self) -> Path:
        return Path(self._session.end_profiling())


def _cause(error: Exception) -> str:
    return " ".join(str(error).split(" : ", 3)[-1].split()).rstrip(".") + "."
