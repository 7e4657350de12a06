"""Runs a model as a user would: in stock onnxruntime, OpenVINO or LiteRT, here on one thread."""

import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.cache import Feed
from benchmarks.errors import BenchmarkError
from quantline.runtime.compilers.openvino import import_openvino

FATAL_ONLY = 4


class Model:
    """`run` may be called from several threads at once."""

    def __init__(self, path: Path, threads: int = 1) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = FATAL_ONLY
        try:
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's exceptions share no narrower base
            raise BenchmarkError(f"{path.name} does not load: {error}") from error
        self._file_name = path.name
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(self, feed: Feed, outputs: int = 1) -> np.ndarray:
        """The first `outputs`, joined along their last axis."""
        try:
            return joined(self._session.run(self._outputs[:outputs], feed))
        except Exception as error:
            raise BenchmarkError(f"{self._file_name} does not run: {error}") from error


class OpenVinoModel(Model):
    def __init__(self, path: Path) -> None:
        settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
        try:
            self._compiled = import_openvino().Core().compile_model(path, "CPU", settings)
        except RuntimeError as error:
            raise BenchmarkError(f"{path.name} does not load in OpenVINO: {error}") from error
        self._turn = threading.Lock()  # the compiled model has one request

    def run(self, feed: Feed, outputs: int = 1) -> np.ndarray:
        with self._turn:
            return joined(self._compiled(feed).to_tuple()[:outputs])


class LiteRtModel(Model):
    def __init__(self, path: Path) -> None:
        from ai_edge_litert.interpreter import Interpreter

        try:
            self._interpreter = Interpreter(str(path), num_threads=1)
            self._interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            raise BenchmarkError(f"{path.name} does not load in LiteRT: {error}") from error
        self._inputs = self._interpreter.get_input_details()
        self._ends = self._interpreter.get_output_details()
        self._turn = threading.Lock()

    def run(self, feed: Feed, outputs: int = 1) -> np.ndarray:
        interpreter = self._interpreter
        with self._turn:
            for port in self._inputs:
                interpreter.set_tensor(port["index"], feed[port["name"]])
            interpreter.invoke()
            return joined([interpreter.get_tensor(port["index"]) for port in self._ends[:outputs]])


MODELS = {"onnxruntime": Model, "openvino": OpenVinoModel, "litert": LiteRtModel}


def joined(outputs: Sequence[np.ndarray]) -> np.ndarray:
    return outputs[0] if len(outputs) == 1 else np.concatenate(outputs, axis=-1)
