"""Changes the float type that a graph computes in, with a Cast wherever two types meet."""

from collections.abc import Collection
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir

from quantline.graph.editing import (
    Builder,
    all_initializers,
    attribute,
    constant,
    is_op,
    remove_if_unused,
)
from quantline.graph.operands import accepts, float_types, schema_of, subgraphs_of
from quantline.graph.standardize import infer_shapes, opset_of
from quantline.signature import Array

_TYPED_BY_ATTRIBUTE = ("Cast", "SequenceEmpty", "EyeLike", "Bernoulli")


@dataclass(frozen=True)
class Retyped:
    changed: list[ir.Node]
    kept: list[ir.Node]  # that work on the old type still
    constants: int
    casts: int


def retype(
    model: ir.Model,
    old: ir.DataType,
    new: ir.DataType,
    keep: Collection[ir.Node] = (),
    keep_interface: bool = True,
) -> Retyped:
    """Convert in place, subgraphs included. A node that lacks the new type keeps the old."""
    infer_shapes(model)
    return _Retyper(model, old, new, keep).run(keep_interface)


def narrowed(array: Array, dtype: ir.DataType) -> Array:
    """Round to nearest even, but keep finite values finite, as a mask times 0 must be 0."""
    largest = float(ml_dtypes.finfo(dtype.numpy()).max)
    if array.dtype.itemsize > dtype.itemsize:
        array = np.where(np.isfinite(array), np.clip(array, -largest, largest), array)
    return np.asarray(array).astype(dtype.numpy())


class _Retyper:
    def __init__(
        self, model: ir.Model, old: ir.DataType, new: ir.DataType, keep: Collection[ir.Node]
    ) -> None:
        self.model, self.old, self.new, self.keep = model, old, new, keep
        self.builder, self.opset = Builder(model), opset_of(model)
        self.widens_all = new.itemsize > old.itemsize and not keep
        self.twins: dict[ir.Value, ir.Value] = {}  # in the other type
        self.constants = self.casts = 0

    def run(self, keep_interface: bool) -> Retyped:
        nodes = [node for node in self.model.graph.all_nodes() if self._touches(node)]
        changed = [node for node in nodes if self._can_change(node)]
        kept = [node for node in nodes if not self._can_change(node)]
        inner = {graph for node in changed for graph in subgraphs_of(node)}
        graphs = inner if keep_interface else {*inner, self.model.graph}
        reads = [
            (node, position, self._wanted(node, position, is_changed))
            for group, is_changed in ((changed, True), (kept, False))
            for node in group
            for position, value in enumerate(node.inputs)
            if value is not None and value.dtype == self.old
        ]
        results = [
            (graph, position, self.new if graph in graphs else self.old)
            for graph in self.model.graphs()
            for position, value in enumerate(graph.outputs)
            if value.dtype == self.old
        ]
        for value in (v for graph in graphs for v in graph.inputs):
            self._set_type(value)
        for node in changed:
            self._change(node)
        for node, position, dtype in reads:
            node.replace_input_with(position, self._as_type(node.inputs[position], dtype))
        for graph, position, dtype in results:
            self._give(graph, position, dtype)
        self.model.graph.sort()
        for value in all_initializers(self.model):
            if remove_if_unused(value) and (twin := self.twins.get(value)):
                twin.name = value.name
        return Retyped(changed, kept, self.constants, self.casts)

    def _touches(self, node: ir.Node) -> bool:
        return any(v is not None and v.dtype == self.old for v in (*node.inputs, *node.outputs))

    def _can_change(self, node: ir.Node) -> bool:
        if self.widens_all:
            return True
        schema = schema_of(node, self.opset)
        values = [v for v in (*node.inputs, *node.outputs) if v is not None and v.name]
        are_tensors = all(isinstance(value.type, ir.TensorType) for value in values)
        if schema is None or node in self.keep or not are_tensors:
            return False
        if is_op(node, "Constant") and "value" not in node.attributes:
            return False
        floats = [n for n, value in enumerate(node.outputs) if value.dtype == self.old]
        return all(accepts(schema.outputs, position, self.new) for position in floats)

    def _wanted(self, node: ir.Node, position: int, is_changed: bool) -> ir.DataType | None:
        if is_op(node, "Cast", "Shape", "Size"):
            return None  # any type will do
        schema = schema_of(node, self.opset)
        can = self.widens_all or (schema is not None and accepts(schema.inputs, position, self.new))
        return self.new if is_changed and can else self.old

    def _set_type(self, value: ir.Value) -> None:
        if value.dtype == self.old and (self.widens_all or isinstance(value.type, ir.TensorType)):
            value.type = _with_element(value.type, self.new)

    def _change(self, node: ir.Node) -> None:
        gives_old = node.outputs[0].dtype == self.old
        for value in node.outputs:
            self._set_type(value)
        if not gives_old or node.domain != "":
            return
        if is_op(node, "Constant", "ConstantOfShape"):
            given = node.attributes.get_tensor("value")
            array = np.zeros(1, np.float32) if given is None else given.numpy()
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(narrowed(array, self.new)))
        elif node.op_type in _TYPED_BY_ATTRIBUTE or node.op_type.startswith("Random"):
            key = "to" if node.op_type == "Cast" else "dtype"
            node.attributes[key] = ir.AttrInt64(key, int(self.new))

    def _as_type(self, value: ir.Value | None, dtype: ir.DataType | None) -> ir.Value | None:
        if value is None or dtype is None or value.dtype == dtype:
            return value
        if value not in self.twins:
            assert value.graph is not None
            builder, name = self.builder.within(value.graph), f"{value.name}_{str(dtype).lower()}"
            if (array := constant(value)) is not None:
                self.twins[value] = builder.constant(name, narrowed(array, dtype))
                self.constants += 1
            else:
                self.twins[value] = self._cast(builder, value, name, dtype)
        return self.twins[value]

    def _give(self, graph: ir.Graph, position: int, dtype: ir.DataType) -> None:
        value = graph.outputs[position]
        if value.dtype != dtype and isinstance(value.type, ir.TensorType):
            cast = self._cast(self.builder.within(graph), value, f"{value.name}_inner", dtype)
            graph.outputs[position] = cast
            if graph is self.model.graph:
                value.name, cast.name = cast.name, value.name

    def _cast(self, builder: Builder, value: ir.Value, name: str, dtype: ir.DataType) -> ir.Value:
        cast = builder.op("Cast", [value], name, to=dtype)
        cast.type, cast.shape = ir.TensorType(dtype), value.shape
        self.casts += 1
        return cast


def _with_element(kind: ir.TypeProtocol | None, dtype: ir.DataType) -> ir.TypeProtocol:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return type(kind)(_with_element(kind.elem_type, dtype))
    return ir.TensorType(dtype)


def widen_float16(model: ir.Model, keep_interface: bool = True) -> bool:
    """Convert all that a model stores or computes in fp16, in place, and tell if there was any."""
    is_fp16 = ir.DataType.FLOAT16 in float_types(model) or _has_float16_parts(model)
    if is_fp16:
        retype(model, ir.DataType.FLOAT16, ir.DataType.FLOAT, keep_interface=keep_interface)
    return is_fp16


def _has_float16_parts(model: ir.Model) -> bool:
    """A mere Cast at an input or an output is no such part."""
    half, nodes = ir.DataType.FLOAT16, list(model.graph.all_nodes())
    casts = (node for node in nodes if is_op(node, "Cast") and attribute(node, "to") == half)
    read = (value for node in nodes if not is_op(node, "Cast") for value in node.inputs)
    return any(cast.outputs[0].uses() for cast in casts) or any(
        value is not None and value.dtype == half for value in (*read, *all_initializers(model))
    )
