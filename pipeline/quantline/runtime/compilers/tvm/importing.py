"""Builds TVM's module: a call for each kernel, and TVM's own translation of every other node."""

import io
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from tvm import relax, tirx
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

from quantline.graph.editing import constant, is_op, name_of
from quantline.runtime.compilers.tvm.lowering.fusion import Kernel
from quantline.runtime.compilers.tvm.lowering.operators import (
    Reshape,
    inputs_of,
    operator_of,
    shape_of,
    size_of,
)
from quantline.runtime.compilers.tvm.lowering.pipeline import Lowered
from quantline.runtime.compilers.tvm.tir import Argument, Function, dtype_name

Writer = Callable[[Kernel], Function]
# The importer refuses operators that it does not know, so ours travel as this one, marked.
_CARRIER, _MARK = "Identity", "quantline_call"
_VIEW = "vm.builtin.reshape"


def kernel_name(kernel: Kernel) -> str:
    operator = operator_of(kernel.layer)
    return type(operator).__name__.lower() if operator else "elementwise"


def is_stored(argument: Argument) -> bool:
    """Tell whether a kernel's argument is a constant of the library."""
    return not isinstance(argument, ir.Value) or argument.const_value is not None


def imported(lowered: Lowered, write: Writer) -> Any:
    """Return the module. The lowered model is left as it was."""
    functions = {kernel.output: (kernel, write(kernel)) for kernel in lowered.kernels}
    originals, model = list(lowered.model.graph), lowered.model.clone()
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    calls: list[tuple[ir.Value, tuple[Kernel, Function] | None]] = []
    for original, node in zip(originals, list(model.graph), strict=True):
        result, call = original.outputs[0], functions.get(original.outputs[0])
        if call or isinstance(operator_of(original), Reshape):
            sources = _run_time_inputs(call[1]) if call else inputs_of(original)
            inputs = [values[name_of(source)] for source in sources]
            carrier = ir.node(_CARRIER, inputs, {_MARK: len(calls)})
            ir.convenience.replace_nodes_and_values(
                model.graph, node, [node], [carrier], node.outputs, carrier.outputs
            )
            values[name_of(result)] = carrier.outputs[0]
            calls.append((result, call))
        elif is_op(node, "Constant") and (tensor := ir.convenience.get_const_tensor(result)):
            node.attributes.clear()  # the importer knows only the attribute `value`
            node.attributes.add(ir.AttrTensor("value", tensor))
    passes.RemoveUnusedNodesPass()(model)
    for number, value in enumerate(model.graph.inputs):
        value.name = f"{_MARK}_input{number}"  # a user's name would become part of CUDA source
    importer = _Importer(calls)
    # It warns of each name that it respells, and prints whole tensors when it fails.
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        module = importer.from_onnx(ir.to_proto(model).graph, model.opset_imports[""])
    return relax.transform.DeadCodeElimination()(module)


def _run_time_inputs(function: Function) -> list[ir.Value]:
    return [x for x in function.arguments if isinstance(x, ir.Value) and not is_stored(x)]


def stored_array(argument: Argument) -> Any:
    array = constant(argument) if isinstance(argument, ir.Value) else argument
    return np.ascontiguousarray(array).reshape(-1)


class _Importer(ONNXGraphImporter):  # type: ignore[misc]
    """Kernels take and give flat tensors, so between two of them a Reshape is nothing at all."""

    def __init__(self, calls: Sequence[tuple[ir.Value, tuple[Kernel, Function] | None]]) -> None:
        super().__init__({}, {})
        self._calls = calls
        self._flat: dict[Any, Any] = {}

    def _convert_operator(
        self, op_name: str, inputs: list[Any], attrs: dict[str, Any], opset: int
    ) -> Any:
        if _MARK not in attrs:
            try:
                return self._bounded(super()._convert_operator(op_name, inputs, attrs, opset))
            except Exception as error:  # its converters fail with any kind, and name no operator
                raise ValueError(f"its importer fails on a {op_name} node: {error}") from error
        result, call = self._calls[attrs[_MARK]]
        if call is None:
            flat = self._flattened(inputs[0], inputs_of(result.producer())[0])
        else:
            (kernel, function), given = call, iter(inputs)
            arguments = [
                relax.const(stored_array(x))
                if not isinstance(x, ir.Value) or is_stored(x)
                else self._flattened(next(given), x)
                for x in function.arguments
            ]
            name = self.bb.add_func(function.finish(), kernel_name(kernel))
            kind = relax.TensorType([size_of(result)], dtype_name(result))
            flat = self.bb.emit(relax.call_tir(name, arguments, kind))
        shaped = self._reshaped(flat, result, shape_of(result))
        self._flat[shaped] = flat
        return shaped

    def _bounded(self, result: Any) -> Any:
        """Clamp Gather's indices, as TVM would read outside the table at one out of range."""
        if getattr(getattr(result, "op", None), "name", None) != "relax.take":
            return result
        return self.bb.normalize(relax.op.take(*result.args, result.attrs.axis, mode="clip"))

    def _flattened(self, tensor: Any, value: ir.Value) -> Any:
        if tensor not in self._flat:
            # The importer may know less of the sizes than ONNX's inference does.
            known = relax.TensorType(shape_of(value), dtype_name(value))
            is_known = all(
                isinstance(size, tirx.IntImm) for size in getattr(tensor.ty.shape, "values", [None])
            )
            sized = tensor if is_known else self.bb.match_cast(tensor, known)
            self._flat[tensor] = self._reshaped(sized, value, [size_of(value)])
        return self._flat[tensor]

    def _reshaped(self, tensor: Any, value: ir.Value, shape: Sequence[int]) -> Any:
        """TVM's reshape would copy an input or an output of the model. Its builtin never does."""
        ends = [value, *(node.outputs[0] for node in value.consumers() if is_op(node, "Identity"))]
        if not any(end.is_graph_input() or end.is_graph_output() for end in ends):
            return self.bb.emit(relax.op.reshape(tensor, shape))
        kind, sizes = relax.TensorType(shape, dtype_name(value)), relax.ShapeExpr(shape)
        return self.bb.emit(relax.call_pure_packed(_VIEW, tensor, sizes, ty_args=kind))
