"""OpenVINO's CPU device as a `Runtime`, for the models of the target `openvino`."""

import sys
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import onnx

from quantline.errors import RuntimeRefusal
from quantline.graph.io import serialize
from quantline.parallel import CORES, WORKERS
from quantline.runtime.compilers.base import failing_as, import_extra
from quantline.runtime.protocol import Loadable, Session
from quantline.runtime.timing import time_in_turns
from quantline.signature import Detached, Feed, Outputs

SETTINGS = {"INFERENCE_PRECISION_HINT": "f32"}  # some CPUs would otherwise use bfloat16
_TELEMETRY = "openvino_telemetry"
_LAYERS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")
_FIRST_RUN = threading.Lock()
_REMEDY = "Cut that part off with output_nodes, or use the target cpu."


def import_openvino() -> ModuleType:
    """Import OpenVINO with its telemetry package hidden, so that it reports nothing to Intel."""
    if _TELEMETRY in sys.modules:  # the caller's own code has made that choice
        return import_extra("openvino", "openvino")
    sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        return import_extra("openvino", "openvino")
    finally:
        del sys.modules[_TELEMETRY]


def on_threads(threads: int) -> dict[str, object]:
    """Return the settings for this many threads. By default it would skip hyper-threads."""
    return {
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,
    }


def layer_kernels(compiled: Any) -> list[tuple[list[str], bool]]:
    """For each kernel with products: the nodes fused into it, and whether it runs in integers."""
    found = []
    for kernel in compiled.get_runtime_model().get_ordered_ops():
        if (facts := kernel.get_rt_info())["layerType"].value in _LAYERS:
            # Its runtimePrecision would also say i8 for a float layer with 8-bit weights.
            is_integer = kernel.get_input_element_type(0).get_type_name() in ("u8", "i8")
            found.append((facts["originalLayersNames"].value.split(","), is_integer))
    return found


class OpenVinoRuntime:
    """It runs whole models as they are deployed, so it takes neither `expose` nor `optimize`."""

    name = "OpenVINO"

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
    ) -> "OpenVinoSession":
        assert optimize
        assert not list(expose)
        return OpenVinoSession(model, label, threads or CORES // WORKERS)

    def latencies(self, runs: Sequence[tuple[Session, Feed]]) -> list[list[float]]:
        return time_in_turns(runs, time.process_time)  # it may hand a run to a thread of its own

    def integer_kernels(self, model: Loadable, label: str) -> set[str]:
        kernels = layer_kernels(self.open(model, label).compiled)
        return {name for names, is_integer in kernels if is_integer for name in names}


class OpenVinoSession:
    def __init__(self, model: Loadable, label: str, threads: int) -> None:
        core, self._label, self._own = import_openvino().Core(), label, threading.local()
        self._has_run = False
        proto = _as_proto(model)
        stored = {tensor.name for tensor in proto.graph.initializer}
        self.input_names = [v.name for v in proto.graph.input if v.name not in stored]
        self.output_names = [value.name for value in proto.graph.output]
        content = model if isinstance(model, Path) else proto.SerializeToString()
        settings = SETTINGS | on_threads(threads)
        with failing_as(f"OpenVINO cannot compile {label}", _REMEDY, RuntimeRefusal):
            self.compiled = core.compile_model(core.read_model(content), "CPU", settings)
            self._read = inputs_read(self.compiled, self.input_names)

    def run(self, feed: Feed, outputs: Sequence[str] | None = None) -> Outputs:
        if self._has_run:
            return self._run(feed, outputs)
        with _FIRST_RUN:  # two threads that start OpenVINO's first runs together can deadlock
            found, self._has_run = self._run(feed, outputs), True
        return found

    def _run(self, feed: Feed, outputs: Sequence[str] | None) -> Outputs:
        with failing_as(f"OpenVINO cannot run {self._label}", _REMEDY, RuntimeRefusal):
            if not hasattr(self._own, "request"):
                self._own.request = self.compiled.create_infer_request()
            results = self._own.request.infer([feed[name] for name in self._read])
        found = {name: np.asarray(results[index]) for index, name in enumerate(self.output_names)}
        return {name: found[name] for name in outputs or found}


def inputs_read(compiled: Any, names: Sequence[str]) -> list[str]:
    """Name the compiled model's inputs. It drops those that nothing reads."""
    return [next(name for name in names if name in port.get_names()) for port in compiled.inputs]


def _as_proto(model: Loadable) -> onnx.ModelProto:
    if isinstance(model, Path):
        return onnx.load(model, format="protobuf", load_external_data=False)
    if not isinstance(model, Detached):
        return onnx.load_from_string(model if isinstance(model, bytes) else serialize(model))
    proto = onnx.load_from_string(model.graph)
    for tensor in proto.graph.initializer:
        if tensor.name in model.weights:
            tensor.CopyFrom(onnx.numpy_helper.from_array(model.weights[tensor.name], tensor.name))
    return proto
