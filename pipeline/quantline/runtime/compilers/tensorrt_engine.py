"""Calls into `tensorrt` or `tensorrt_rtx`: parsing, building an engine, and running one."""

from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from quantline.errors import QuantlineError, RuntimeRefusal
from quantline.runtime.compilers.base import NotRunnableHere, cause_of, import_extra
from quantline.runtime.compilers.cuda import require_gpu
from quantline.runtime.compilers.manifest import Step
from quantline.signature import Array, Feed


@cache
def _logger(module: ModuleType) -> Any:
    """Make the process's one TensorRT logger, which keeps errors for our messages."""

    class Recorder(module.ILogger):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            module.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(module.ILogger.Severity.ERROR):
                self.errors.append(message)

    return Recorder()


class TensorRT:
    def __init__(self, name: str) -> None:
        self.name, self.module = name, import_extra("tensorrt", name)
        self.logger = _logger(self.module)
        self._picks_gpus = name == "tensorrt_rtx"
        if not self._picks_gpus:
            self.module.init_libnvinfer_plugins(self.logger, "")
        self._builder: Any = None
        self._parser: Any = None

    def cause(self) -> str:
        """Return the first logged error, but for the driver error that a missing GPU adds."""
        errors = [error for error in self.logger.errors if "cudaError 35" not in error]
        return cause_of((errors or self.logger.errors or ["it gave no reason"])[0])

    def parse(self, model: bytes) -> tuple[Any, dict[str, str]]:
        """Return the network, which is valid until the next call, and the errors by node name."""
        self.logger.errors.clear()
        self._builder = self._builder or self.module.Builder(self.logger)
        flag = self.module.NetworkDefinitionCreationFlag.STRONGLY_TYPED  # Q/DQ sets all precision
        network = self._builder.create_network(1 << int(flag))
        self._parser = parser = self.module.OnnxParser(network, self.logger)  # owns the weights
        if parser.parse(model):
            return network, {}
        errors = map(parser.get_error, range(parser.num_errors))
        return network, {error.node_name(): error.desc() for error in errors} or {"": self.cause()}

    def unsized_tensors(self, network: Any) -> set[str]:
        """Name the inputs whose values decide a shape, and the outputs of unknown shape."""
        inputs = map(network.get_input, range(network.num_inputs))
        outputs = map(network.get_output, range(network.num_outputs))
        return {tensor.name for tensor in inputs if tensor.is_shape_tensor} | {
            tensor.name for tensor in outputs if -1 in tuple(tensor.shape)
        }

    def arch_for(self, wanted: str | None) -> str | None:
        """Check the architecture. None means one engine for the RTX GPUs from Ampere on."""
        if not self._picks_gpus:
            known = [require_gpu().arch]
            remedy = "It builds for the GPU that it runs on, so compile on that GPU."
        else:
            known = self._architectures()
            remedy = f"Use {', '.join(known)}; or install tensorrt, and compile on that GPU."
        if wanted and wanted not in known:
            raise QuantlineError(f"{self.name} cannot build for {wanted} here. {remedy}")
        return wanted if self._picks_gpus else known[0]

    def _architectures(self) -> list[str]:
        names = self.module.ComputeCapability.__members__
        return [f"sm_{name[2:]}" for name in names if name.startswith("SM")]

    def lacks(self, arch: str) -> bool:
        """TensorRT-RTX leaves out the data center's GPUs, such as sm_90, but takes future ones."""
        known = self._architectures() if self._picks_gpus else [arch]
        return arch not in known and int(arch[3:]) < max(int(one[3:]) for one in known)

    def build_engine(self, model: bytes, arch: str | None, opt_level: int | None) -> bytes:
        network, errors = self.parse(model)
        config = self._builder.create_builder_config()
        if opt_level is not None:
            config.builder_optimization_level = opt_level
        if arch and self._picks_gpus:
            config.num_compute_capabilities = 1
            config.set_compute_capability(
                getattr(self.module.ComputeCapability, f"SM{arch[3:]}"), 0
            )
        engine = None if errors else self._builder.build_serialized_network(network, config)
        if engine is None:
            raise RuntimeRefusal(
                f"TensorRT cannot build an engine: {self.cause()} "
                "Use the back end onnxruntime or tvm."
            )
        return bytes(engine)


class Engine:
    """A loaded engine, with one buffer on the GPU for each input and output."""

    def __init__(self, path: Path, step: Step, library: str) -> None:
        self._gpu, self._step = require_gpu(), step
        self._library = trt = TensorRT(library)
        trt.logger.errors.clear()
        if trt.lacks(self._gpu.arch):
            raise NotRunnableHere(
                f"{library} runs on no {self._gpu.arch} GPU. Install the package tensorrt here and "
                "compile again, or use the back end tvm."
            )
        with self._gpu.current():
            self._runtime = trt.module.Runtime(trt.logger)
            self._engine = engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
            self._context = None if engine is None else engine.create_execution_context()
            if self._context is None:
                raise NotRunnableHere(
                    f"{library} cannot load {path.name} on this {self._gpu.arch} GPU: "
                    f"{trt.cause()} Compile again on this machine."
                )
            self._stream = self._gpu.new_stream(self)
            self._buffers: dict[str, int] = {}
            for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
                self._buffers[name] = self._gpu.allocate(self._empty(name).nbytes, self)
                self._context.set_tensor_address(name, self._buffers[name])

    def _empty(self, name: str) -> Array:
        dtype = self._library.module.nptype(self._engine.get_tensor_dtype(name))
        return np.empty(tuple(self._engine.get_tensor_shape(name)), dtype)

    def run(self, feed: Feed) -> dict[str, Array]:
        results = {name: self._empty(name) for name in self._step.outputs}
        self._library.logger.errors.clear()
        with self._gpu.current():
            for name in self._buffers.keys() & feed.keys():
                staged = self._empty(name)  # so that the copy is exactly the buffer's size
                staged[...] = feed[name]
                self._gpu.upload(self._buffers[name], staged)
            if not (self._context and self._context.execute_async_v3(self._stream)):
                raise QuantlineError(
                    f"TensorRT cannot run {self._step.file}: {self._library.cause()} "
                    "Compile again on this machine."
                )
            self._gpu.wait(self._stream)
            for name, result in results.items():
                self._gpu.download(self._buffers[name], result)
        return results
