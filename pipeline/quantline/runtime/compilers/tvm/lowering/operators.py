"""The few operators that have kernels, and an editor that puts them into a graph.

Such a node keeps its operator in `meta`. Its tensors have fixed sizes. Every other node stays
ONNX, and TVM's importer translates it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from quantline.graph.editing import Builder
from quantline.graph.windows import Window
from quantline.signature import Array

DOMAIN = "quantline"
_KEY = "quantline.operator"
Shape = tuple[int, ...]
FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
BYTES = (ir.DataType.INT8, ir.DataType.UINT8)
GRID_TYPES = (*BYTES, ir.DataType.INT16, ir.DataType.UINT16)


@dataclass(frozen=True)
class Elementwise:
    """A formula over inputs that broadcast. Quantize and Dequantize take a scale and zero point."""

    name: str
    attributes: Mapping[str, Any] = field(default_factory=dict)


class Axis(NamedTuple):
    """Position i of a view's axis reads position (start + step·i) // repeat of axis `source`."""

    source: int
    start: int = 0
    step: int = 1
    repeat: int = 1
    table: tuple[int, ...] | None = None  # if given, it reads position table[i] instead


@dataclass(frozen=True)
class View:
    """A transpose, a slice, an enlargement by repeating, or a choice of positions."""

    axes: tuple[Axis, ...]


@dataclass(frozen=True)
class Concat:
    axis: int


@dataclass(frozen=True)
class Reshape:
    """The same memory with other sizes."""


@dataclass(frozen=True, eq=False)
class Product:
    """A convolution of [..., *spatial, channels] or, with no windows, a matrix product.

    If `is_integer`, it gives Σ (x − zero_point)(weight − weight_zero_point) in int32. A float one
    may have int8 weights too. With no weights, a second input holds [..., channels, outputs].
    """

    weights: Array | None  # [outputs, *taps, channels of a group]
    windows: tuple[Window, ...] = ()
    groups: int = 1
    is_integer: bool = False
    zero_point: int = 0
    weight_zero_points: Array | None = None  # by output; None if all are 0


@dataclass(frozen=True, eq=False)
class Sliding:
    """A pool or a depthwise convolution of [batch, *spatial, channels]."""

    combine: Literal["sum", "max"]
    windows: tuple[Window, ...]
    weights: Array | None = None  # [*taps, channels]
    weight_zero_points: Array | None = None


@dataclass(frozen=True)
class Rows:
    """An operator along the last axis. The last three kinds leave that axis a size of 1."""

    kind: Literal["softmax", "normalize", "sum", "max", "min"]
    epsilon: float = 0.0


Operator = Elementwise | View | Concat | Reshape | Product | Sliding | Rows
Kind = TypeVar("Kind")


def operator_of(node: ir.Node | None) -> Operator | None:
    return None if node is None else node.meta.get(_KEY)


def maker(value: ir.Value, kind: type[Kind]) -> Kind | None:
    """Return the operator that makes the value, if it is of this kind."""
    operator = operator_of(value.producer())
    return operator if isinstance(operator, kind) else None


def is_formula(node: ir.Node | None, name: str) -> bool:
    return isinstance(operator := operator_of(node), Elementwise) and operator.name == name


def inputs_of(node: ir.Node | None) -> list[ir.Value]:
    return [] if node is None else [value for value in node.inputs if value is not None]


def shape_of(value: ir.Value) -> Shape:
    assert value.shape is not None
    return value.shape.numpy()


def size_of(value: ir.Value) -> int:
    return math.prod(shape_of(value))


def dtype_of(value: ir.Value) -> ir.DataType:
    assert value.dtype is not None
    return value.dtype


def is_plain(value: ir.Value | None, dtypes: Sequence[ir.DataType]) -> bool:
    """Tell whether it is a tensor of one of these types, with sizes that 32-bit indices cover."""
    if value is None or not isinstance(value.type, ir.TensorType) or value.dtype not in dtypes:
        return False
    return value.shape is not None and value.shape.is_static() and 0 < size_of(value) < 2**29


class Editor:
    """Adds operators at the end of a graph, with their results' types and sizes."""

    def __init__(self, model: ir.Model) -> None:
        self.graph, self._builder = model.graph, Builder(model)

    def add(
        self,
        operator: Operator,
        inputs: Sequence[ir.Value],
        shape: Sequence[int],
        dtype: ir.DataType | None = None,
    ) -> ir.Value:
        node = self._builder.node(type(operator).__name__, inputs, self._next_name())
        node.domain, node.meta[_KEY], result = DOMAIN, operator, node.outputs[0]
        result.dtype, result.shape = dtype or dtype_of(inputs[0]), ir.Shape(shape)
        return result

    def constant(self, values: ArrayLike, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        return self._builder.constant(self._next_name(), np.asarray(values, dtype.numpy()))

    def _next_name(self) -> str:
        return f"lowered_{len(self.graph)}_{len(self.graph.initializers)}"

    def formula(
        self,
        name: str,
        *operands: ir.Value | ArrayLike,
        dtype: ir.DataType | None = None,
        **attributes: Any,
    ) -> ir.Value:
        values = [x if isinstance(x, ir.Value) else self.constant(x) for x in operands]
        shape = np.broadcast_shapes(*map(shape_of, values))
        return self.add(Elementwise(name, attributes), values, shape, dtype)

    def reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        if maker(value, Reshape):
            (value,) = inputs_of(value.producer())
        return value if shape_of(value) == tuple(shape) else self.add(Reshape(), [value], shape)

    def view(self, value: ir.Value, axes: Sequence[Axis], shape: Sequence[int]) -> ir.Value:
        """Add a view, unless a transpose before it or a Reshape can do its work."""
        if (order := transposition(value)) is not None:
            (value,) = inputs_of(value.producer())
            axes = [axis._replace(source=order[axis.source]) for axis in axes]
        is_whole = all(axis == Axis(axis.source) for axis in axes)
        long = [axis.source for axis, size in zip(axes, shape, strict=True) if size > 1]
        if is_whole and math.prod(shape) == size_of(value) and long == sorted(long):
            return self.reshape(value, shape)
        return self.add(View(tuple(axes)), [value], shape)

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        if value.const_value is not None:
            return self.constant(value.const_value.numpy().transpose(order), dtype_of(value))
        return self.view(value, [*map(Axis, order)], [shape_of(value)[axis] for axis in order])

    def move_axis(self, value: ir.Value, source: int, destination: int) -> ir.Value:
        rank = len(shape_of(value))
        order = [axis for axis in range(rank) if axis != source % rank]
        order.insert(destination % rank, source % rank)
        return self.transpose(value, order)


def transposition(value: ir.Value) -> list[int] | None:
    """Return the order of axes, if a view that only transposes makes the value."""
    view = maker(value, View)
    if view is None or size_of(value) != size_of(inputs_of(value.producer())[0]):
        return None
    is_whole = all(axis == Axis(axis.source) for axis in view.axes)
    return [axis.source for axis in view.axes] if is_whole else None
