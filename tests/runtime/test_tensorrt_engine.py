"""The code that feeds TensorRT engines, against stand-ins for the driver and the engine.

This checks our buffers and the chaining of parts. Only the tests marked `needs_gpu` meet a GPU.
"""

import ctypes
import gc
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import quantline
from compilers import agreement, compiled, needs_no_gpu, needs_tensorrt
from graphs import build, normal, run
from quantline.runtime.compilers import cuda
from quantline.runtime.compilers import tensorrt_engine as engine


class HostDriver:
    """Its device memory is host memory. Calls that it does not define just succeed."""

    def __init__(self, capability=(8, 6)):
        self.blocks, self.capability = {}, capability

    def __getattr__(self, name):
        return lambda *arguments: 0

    def cuDeviceGetAttribute(self, number, attribute, device):
        number._obj.value = self.capability[attribute - 75]

    def cuMemAlloc_v2(self, address, size):
        block = ctypes.create_string_buffer(size.value)
        address._obj.value = ctypes.addressof(block)
        self.blocks[address._obj.value] = block

    def cuMemFree_v2(self, address):
        del self.blocks[address.value]

    def cuMemcpyHtoD_v2(self, destination, source, size):
        ctypes.memmove(destination.value, source.value, size.value)

    cuMemcpyDtoH_v2 = cuMemcpyHtoD_v2


class OnnxEngine:
    """An engine and its context in one, for a float32 part that was stored as ONNX."""

    def __init__(self, content, driver):
        self.model, self.driver, self.views = onnx.load_from_string(content), driver, {}
        graph = self.model.graph
        self.shapes = {
            value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            for value in (*graph.input, *graph.output)
        }
        self.num_io_tensors = len(self.shapes)
        self.get_tensor_name = list(self.shapes).__getitem__
        self.get_tensor_shape = self.shapes.get

    def create_execution_context(self):
        return self

    def get_tensor_dtype(self, name):
        import tensorrt_rtx

        return tensorrt_rtx.DataType.FLOAT

    def set_tensor_address(self, name, address):
        view = np.frombuffer(self.driver.blocks[address], np.float32)
        self.views[name] = view.reshape(self.shapes[name])

    def execute_async_v3(self, stream):
        graph = self.model.graph
        results = run(self.model, {value.name: self.views[value.name] for value in graph.input})
        for value, result in zip(graph.output, results, strict=True):
            self.views[value.name][...] = result
        return True


@needs_tensorrt
@needs_no_gpu
def test_tensors_pass_between_engines_and_onnxruntime_and_buffers_are_freed(tmp_path, monkeypatch):
    driver = HostDriver()
    runtime = SimpleNamespace(deserialize_cuda_engine=lambda content: OnnxEngine(content, driver))
    monkeypatch.setattr("tensorrt_rtx.Runtime", lambda logger: runtime)
    monkeypatch.setattr(engine, "require_gpu", lambda: cuda.Gpu(driver))
    monkeypatch.setattr(engine.TensorRT, "build_engine", lambda self, model, *options: model)
    model = build(
        "(float[3, 2, 2] x, float[3] k) => (float[3] y, float[3, 2, 2] a) "
        "{ a = Exp(x) d = Det(a) y = Sub(d, k) }"
    )
    out = compiled(tmp_path, model, "tensorrt").path
    assert agreement(out, model, {"x": normal(3, 2, 2), "k": normal(3)}) > 100

    loaded = quantline.load(out)
    assert loaded.manifest.comparison.ran == "compiled"
    gc.collect()
    assert len(driver.blocks) == 5
    del loaded
    gc.collect()
    assert not driver.blocks


@needs_tensorrt
def test_a_gpu_that_tensorrt_rtx_lacks_gets_a_remedy_that_can_work(tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "require_gpu", lambda: cuda.Gpu(HostDriver((9, 0))))
    with pytest.raises(quantline.QuantlineError, match=r"no sm_90 GPU\. Install the package"):
        engine.Engine(tmp_path / "part0.engine", None, "tensorrt_rtx")
    assert not engine.TensorRT("tensorrt_rtx").lacks("sm_130")
