"""Stock onnxruntime as a `Runtime`."""

import json
import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from quantline.errors import QuantlineError, RuntimeRefusal
from quantline.files import printable
from quantline.graph.editing import name_of
from quantline.graph.io import load_model, runnable
from quantline.graph.macs import INTEGER_PRODUCTS
from quantline.parallel import CORES, WORKERS
from quantline.runtime.protocol import Loadable, Session
from quantline.runtime.timing import time_in_turns
from quantline.signature import Detached, Feed, Outputs

_CUDA = "CUDAExecutionProvider"
_LEVELS = onnxruntime.GraphOptimizationLevel
_SAVED_WEIGHTS_KEY = "session.optimized_model_external_initializers_file_name"


class OnnxRuntime:
    name = "onnxruntime"

    def __init__(self, operator_libraries: Sequence[Path] = (), cuda: bool = False) -> None:
        self._libraries = list(dict.fromkeys(operator_libraries))
        self._providers: list[object] = ["CPUExecutionProvider"]
        if cuda and _CUDA in onnxruntime.get_available_providers():
            onnxruntime.preload_dlls()  # finds CUDA and cuDNN where pip put them
            self._providers.insert(0, (_CUDA, {"use_tf32": "0"}))  # TF32 would change the ranges
        self._options(1)  # so that a bad library is refused before any work

    def open(
        self,
        model: Loadable,
        label: str,
        *,
        expose: Iterable[str] = (),
        threads: int | None = None,
        optimize: bool = True,
        pool_memory: bool = True,
        is_ours: bool = False,
    ) -> "OnnxSession":
        options = self._options(threads)
        options.enable_cpu_mem_arena = options.enable_mem_pattern = pool_memory
        if not optimize:
            options.graph_optimization_level = _LEVELS.ORT_DISABLE_ALL
        return OnnxSession(_content(model, expose), label, options, self._providers, is_ours)

    def latencies(self, runs: Sequence[tuple[Session, Feed]]) -> list[list[float]]:
        return time_in_turns(runs)

    def integer_kernels(self, model: Loadable, label: str) -> set[str]:
        """Read them from the graph that onnxruntime saves after fusing its operators."""
        options = self._options(None)
        options.graph_optimization_level = _LEVELS.ORT_ENABLE_EXTENDED
        options.add_session_config_entry(_SAVED_WEIGHTS_KEY, "fused.onnx.data")
        with tempfile.TemporaryDirectory() as folder:
            options.optimized_model_filepath = fused = str(Path(folder, "fused.onnx"))
            OnnxSession(_content(model), label, options, self._providers)
            nodes = ir.load(fused).graph.all_nodes()
        products = (node for node in nodes if node.op_type in INTEGER_PRODUCTS)
        return {name_of(item) for node in products for item in (node, *node.inputs)}

    def profile(self, model: Loadable, feed: Feed, optimize: bool) -> list[dict[str, Any]]:
        """Return the profiler's events of one run."""
        options = self._options(None)
        # The last level pads channels for this CPU's vectors, and a packed weight has no shape.
        level = _LEVELS.ORT_ENABLE_EXTENDED if optimize else _LEVELS.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.graph_optimization_level, options.enable_profiling = level, True
        with tempfile.TemporaryDirectory() as folder:
            options.profile_file_prefix = str(Path(folder, "profile"))
            session = OnnxSession(_content(model), "the quantized model", options, self._providers)
            session.run(feed)
            return list(json.loads(session.end_profiling().read_bytes()))

    def _options(self, threads: int | None) -> onnxruntime.SessionOptions:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or CORES // WORKERS
        options.log_severity_level = 4  # failures reach us as exceptions
        for path in self._libraries:
            try:
                options.register_custom_ops_library(str(path))
            except Exception as error:
                raise QuantlineError(
                    f"custom_op_library: cannot load {path}: {_cause(error)} "
                    "Give a library of custom operators that was built for onnxruntime."
                ) from error
        return options


class OnnxSession:
    def __init__(
        self,
        model: bytes | Path | Detached,
        label: str,
        options: onnxruntime.SessionOptions,
        providers: list[object],
        is_ours: bool = False,
    ) -> None:
        self._label, self._failure = label, RuntimeError if is_ours else RuntimeRefusal
        self._fed: Feed = {}
        if isinstance(model, Detached):
            model = self._share_weights(model, options)
        try:
            self._session = onnxruntime.InferenceSession(model, options, providers)
        except Exception as error:  # onnxruntime's exceptions share no base class
            if unknown := re.search(r"(\S+)\(-1\) is not a registered function/op", str(error)):
                raise self._failure(
                    f"{label} has the operator {unknown[1]}, which onnxruntime does not know. Give "
                    "the library that defines it as custom_op_library, or export without it."
                ) from error
            remedy = " Export the model again, with standard operators and an opset that it "
            raise self._failure(
                f"onnxruntime {onnxruntime.__version__} cannot load {label}: {_cause(error)}"
                + ("" if is_ours else f"{remedy}supports.")
            ) from error
        self._session._model_bytes = None  # a copy of the weights, kept only to switch providers
        self.on_cuda: bool = _CUDA in self._session.get_providers()  # it falls back by itself
        self.input_names = [v.name for v in self._session.get_inputs() if v.name not in self._fed]
        self.output_names = [output.name for output in self._session.get_outputs()]

    def run(self, feed: Feed, outputs: Sequence[str] | None = None) -> Outputs:
        names = self.output_names if outputs is None else list(outputs)
        try:
            results = self._session.run(names, feed | self._fed) if names else []
        except Exception as error:
            raise self._failure(
                f"onnxruntime cannot run {self._label}: {_cause(error)} "
                "Check that the samples and input_shape are what the model was built for."
            ) from error
        return dict(zip(names, map(_as_tensor, results), strict=True))

    def end_profiling(self) -> Path:
        return Path(self._session.end_profiling())

    def _share_weights(self, model: Detached, options: onnxruntime.SessionOptions) -> bytes:
        """Hand the weights over. A large model's float ones become inputs, since onnxruntime copies
        initializers while it loads. Integer weights stay constant, as their kernels need."""
        if model.is_large:
            self._fed = {n: array for n, array in model.weights.items() if array.dtype.kind == "f"}
        names = [name for name in model.weights if name not in self._fed]
        self._weights = [onnxruntime.OrtValue.ortvalue_from_numpy(model.weights[n]) for n in names]
        if names:
            options.add_external_initializers(names, self._weights)
        return _with_inputs_for(model.graph, self._fed) if self._fed else model.graph


def _as_tensor(result: Any) -> Any:
    """Turn a list of maps from classes to scores into the tensor that stands for it in a graph."""
    if isinstance(result, list) and result and isinstance(result[0], dict):
        return np.array([[row[label] for label in sorted(row)] for row in result], np.float32)
    return result


def _with_inputs_for(graph: bytes, weights: Feed) -> bytes:
    proto = onnx.load_model_from_string(graph)
    constant = [tensor for tensor in proto.graph.initializer if tensor.name not in weights]
    proto.graph.input.extend(
        onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in proto.graph.initializer
        if tensor.name in weights
    )
    del proto.graph.initializer[:]
    proto.graph.initializer.extend(constant)
    return bytes(proto.SerializeToString())


def _content(model: Loadable, expose: Iterable[str] = ()) -> bytes | Path | Detached:
    if isinstance(model, Path) and printable(str(model)) != str(model):
        model = load_model(model)  # onnxruntime takes no path that is not UTF-8
    return model if isinstance(model, bytes | Path | Detached) else runnable(model, expose)


def _cause(error: Exception) -> str:
    return " ".join(str(error).split(" : ", 3)[-1].split()).rstrip(".") + "."
