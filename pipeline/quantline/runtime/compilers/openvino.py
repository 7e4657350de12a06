"""OpenVINO: a blob that is compiled for this kind of CPU."""

import io
from pathlib import Path

import numpy as np
import onnx_ir as ir

from quantline.errors import QuantlineError, RuntimeRefusal
from quantline.graph.editing import is_op, operand
from quantline.graph.interface import quantized_node
from quantline.graph.io import serialize
from quantline.runtime.compilers.base import (
    Built,
    NotRunnableHere,
    Recipe,
    failing_as,
    require_extra,
    whole_model_step,
)
from quantline.runtime.compilers.cpus import host_arch
from quantline.runtime.compilers.manifest import Step
from quantline.runtime.openvino import (
    SETTINGS,
    import_openvino,
    inputs_read,
    layer_kernels,
    on_threads,
)
from quantline.signature import Array, Feed

_WIDE = (ir.DataType.INT16, ir.DataType.UINT16)


def require(recipe: Recipe) -> None:
    require_extra("openvino", "openvino")
    if recipe.arch not in (None, host_arch()):
        raise QuantlineError(
            f"OpenVINO compiles only for the CPU that it runs on, here {host_arch()}. "
            f"Compile on an {recipe.arch} machine, or use the back end onnxruntime or tvm."
        )


def build(model: ir.Model, recipe: Recipe, folder: Path) -> Built:
    _refuse_16_bits(model)
    openvino, notes = import_openvino(), []
    with failing_as(
        "OpenVINO cannot compile the model", "Use the back end onnxruntime.", RuntimeRefusal
    ):
        core = openvino.Core()
        compiled = core.compile_model(core.read_model(serialize(model)), "CPU", SETTINGS)
        blob = compiled.export_model().getvalue()
        kernels = layer_kernels(compiled)
    (folder / "model.blob").write_bytes(blob)
    floats = sum(not is_integer for _, is_integer in kernels)
    if floats and quantized_node(model):
        notes.append(f"OpenVINO runs {floats} of {len(kernels)} layers in float on this CPU.")
    if recipe.opt_level is not None:
        notes.append("opt_level has no effect: OpenVINO has no levels.")
    step = whole_model_step(model, "openvino", "cpu", "model.blob")
    return Built(openvino, [step], host_arch(), notes)


def _refuse_16_bits(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        if not is_op(node, "QuantizeLinear", "DequantizeLinear"):
            continue
        source = operand(node, 0)
        tensors = (source, operand(node, 2), node.outputs[0])
        if source and source.const_value is None and any(t and t.dtype in _WIDE for t in tensors):
            raise QuantlineError(
                f"OpenVINO gives wrong results for 16-bit activations, which {node.name} has. "
                "Quantize for the target openvino, or use the back end onnxruntime."
            )


class _Blob:
    def __init__(self, path: Path, step: Step, threads: int) -> None:
        core, settings = import_openvino().Core(), SETTINGS | on_threads(threads)
        remedy = (
            "A blob needs the OpenVINO version and the kind of CPU that built it: compile here."
        )
        with failing_as(f"OpenVINO cannot load {path.name}", remedy, NotRunnableHere):
            self._model = core.import_model(io.BytesIO(path.read_bytes()), "CPU", settings)
        self._inputs = inputs_read(self._model, step.inputs)
        self._outputs = step.outputs

    def run(self, feed: Feed) -> dict[str, Array]:
        results = self._model([feed[name] for name in self._inputs], share_inputs=False)
        return {name: np.asarray(results[index]) for index, name in enumerate(self._outputs)}


def open_step(path: Path, step: Step, library: str, arch: str | None, threads: int) -> _Blob:
    return _Blob(path, step, threads)
