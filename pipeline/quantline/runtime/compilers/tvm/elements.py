"""Writes the expression for one element of a kernel's tensor, through all that is fused into it."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from tvm import tirx

from quantline.graph.editing import constant
from quantline.runtime.compilers.tvm.formulas import FORMULAS, clamp, nearest_integer, real
from quantline.runtime.compilers.tvm.lowering.fusion import Kernel
from quantline.runtime.compilers.tvm.lowering.operators import (
    Concat,
    Elementwise,
    View,
    inputs_of,
    is_formula,
    operator_of,
    shape_of,
)
from quantline.runtime.compilers.tvm.tir import (
    Buffer,
    Expr,
    Function,
    cast,
    dtype_name,
    flat_index,
    load,
)
from quantline.signature import Array

Index = Sequence[Expr]


class Elements:
    """An element's type may be wider than its tensor's: float32 for float16, or for integers."""

    def __init__(self, kernel: Kernel) -> None:
        self.function, self.kernel = Function(kernel.output), kernel
        self._known: dict[tuple[ir.Value, tuple[int, ...]], tuple[Index, Expr]] = {}
        self._tables: dict[tuple[int, ...], Array] = {}
        self._layer_result: Expr = None

    def at(self, value: ir.Value, index: Index, corner: Sequence[int] | None = None) -> Expr:
        """`corner` is any position in the same piece between the kernel's cuts."""
        self._known = {}
        return self._element(value, index, corner or [0] * len(index))

    def write(
        self, index: Index, layer_result: Expr = None, corner: Sequence[int] | None = None
    ) -> None:
        """Store one element of the kernel's output, given its layer's result there."""
        output, self._layer_result = self.kernel.output, layer_result
        element = cast(self.at(output, index, corner), dtype_name(output))
        self.function.store(self.function.result, flat_index(index, shape_of(output)), element)

    def _element(self, value: ir.Value, index: Index, corner: Sequence[int]) -> Expr:
        key = value, tuple(place if isinstance(place, int) else ~id(place) for place in index)
        if key not in self._known:  # the entry keeps the index alive, and so its ids apart
            self._known[key] = index, self.function.bind(self._computed(value, index, corner))
        return self._known[key][1]

    def _computed(self, value: ir.Value, index: Index, corner: Sequence[int]) -> Expr:
        node, array = value.producer(), constant(value)
        if array is not None and array.size and (array == array.flat[0]).all():
            return tirx.const(array.flat[0].item(), dtype_name(value))
        if node is None or not self.kernel.computes(value):
            return load(self.function.argument(value), flat_index(index, shape_of(value)))
        operator, sources = operator_of(node), inputs_of(node)
        if isinstance(operator, View):
            return self._viewed(operator, sources[0], index)
        if isinstance(operator, Concat):
            return self._joined(operator.axis, sources, index, corner)
        if not isinstance(operator, Elementwise):
            return self._layer_result
        if operator.name == "Dequantize" and self._is_requantized(node):
            quantizer = sources[0].producer()
            assert quantizer is not None
            steps = self._steps(sources[0], *self._operands(quantizer, index, corner))
            return tirx.nearbyint(steps) * self._broadcast(sources[1], index, corner)
        return self._formula(operator, value, self._operands(node, index, corner))

    def _viewed(self, view: View, source: ir.Value, index: Index) -> Expr:
        places = {
            axis.source: load(self._table(axis.table), place)
            if axis.table
            else (axis.start + axis.step * place) // axis.repeat
            for axis, place in zip(view.axes, index, strict=True)
        }
        return self._element(source, [places[axis] for axis in sorted(places)], [0] * len(index))

    def _table(self, places: tuple[int, ...]) -> Buffer:
        return self.function.argument(self._tables.setdefault(places, np.array(places, np.int32)))

    def _joined(
        self, axis: int, sources: list[ir.Value], index: Index, corner: Sequence[int]
    ) -> Expr:
        starts = np.cumsum([0, *(shape_of(source)[axis] for source in sources)])
        chosen = int(np.searchsorted(starts, corner[axis], "right")) - 1
        index, corner = list(index), list(corner)
        index[axis] -= int(starts[chosen])
        corner[axis] -= int(starts[chosen])
        return self._element(sources[chosen], index, corner)

    def _operands(self, node: ir.Node, index: Index, corner: Sequence[int]) -> list[Expr]:
        return [self._broadcast(source, index, corner) for source in inputs_of(node)]

    def _broadcast(self, source: ir.Value, index: Index, corner: Sequence[int]) -> Expr:
        shape = shape_of(source)
        own, own_corner = (
            [places[axis] if shape[axis] > 1 else 0 for axis in range(-len(shape), 0)]
            for places in (index, corner)
        )
        return self._element(source, own, own_corner)

    def _is_requantized(self, dequantizer: ir.Node) -> bool:
        """Tell whether it takes off the zero point that a fused Quantize has just added."""
        integers, _, zero_point = inputs_of(dequantizer)
        if not (self.kernel.computes(integers) and is_formula(integers.producer(), "Quantize")):
            return False
        added, taken = constant(inputs_of(integers.producer())[2]), constant(zero_point)
        return added is not None and taken is not None and np.array_equal(added, taken)

    def _steps(self, integers: ir.Value, x: Expr, scale: Expr, zero_point: Expr) -> Expr:
        """Return the distance from the grid's zero point, within the grid and not yet rounded."""
        x, zero_point = cast(x, "float32"), cast(zero_point, "float32")
        scale, limits = cast(scale, "float32"), np.iinfo(dtype_name(integers))
        # Behind a layer it multiplies by 1 / scale, as onnxruntime's integer kernels do.
        steps = x * (real(1) / scale) if self.kernel.layer else x / scale
        low, high = real(limits.min) - zero_point, real(limits.max) - zero_point
        return clamp(steps, low, high)

    def _formula(self, operator: Elementwise, result: ir.Value, operands: list[Expr]) -> Expr:
        if operator.name == "SubtractProduct":
            sums, a, b = (cast(operand, "int32") for operand in operands)
            return sums - a * b
        if operator.name == "Cast":
            return cast(operands[0], dtype_name(result))
        reals = [self.function.bind(cast(operand, "float32")) for operand in operands]
        if operator.name == "Quantize":
            return nearest_integer(self._steps(result, *reals)) + cast(operands[2], "int32")
        if operator.name == "Dequantize":
            return (reals[0] - reals[2]) * reals[1]
        return FORMULAS[operator.name](self.function, *reals, **operator.attributes)
