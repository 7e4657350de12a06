"""What every operator's translation reads and writes: the views of values, and their grids.

An operator runs in integers if its operands are quantized and its result is quantized next.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from quantline.export.tflite.builder import Builder
from quantline.export.tflite.grids import in_type
from quantline.export.tflite.layout import View
from quantline.export.tflite.subgraph import Operator
from quantline.graph.editing import attribute, name_of, operand, sole_consumer
from quantline.graph.qdq import Grid, grid_before, grid_of, is_quantizer, real_constant
from quantline.graph.saturation import clamp_bounds
from quantline.quantize.plan import TensorPlan

BOTH_WIDTHS, ONLY_8_BITS, ONLY_FLOAT = ("int8", "int16"), ("int8",), ()
STORED_TYPES = ("float32", "int8", "uint8", "int16", "int32", "int64", "bool")


class Unwritable(Exception):
    """TFLite has no form of the node. The message says why, as a clause."""


class Translation:
    def __init__(self, model: ir.Model, for_npu: bool) -> None:
        ports = (*model.graph.inputs, *model.graph.outputs)
        self.builder = Builder(list(map(name_of, ports)), for_npu)
        self.views: dict[ir.Value, View] = {}
        self.fusable: dict[ir.Value, Operator] = {}  # may still take an activation function

    def view(self, value: ir.Value | None) -> View:
        if value in self.views:
            return self.views[value]
        grid = grid_before(value)
        if grid and grid.values is not None and (plan := plan_of(grid)):
            return View.plain(self.builder.constant(grid.values, plan))
        array = real_constant(value)
        if array is None:
            raise Unwritable(f"its input {name_of(value)!r} has no form in TFLite")
        if array.dtype.name not in STORED_TYPES:
            raise Unwritable(f"it works on {array.dtype.name}")
        return View.plain(self.builder.constant(array))

    def converted(self, view: View, grid: TensorPlan | None) -> View:
        return view.of(self.builder.converted(view.tensor, grid))

    def operands(
        self, views: Sequence[View], result: ir.Value, types: Sequence[str]
    ) -> tuple[list[View], TensorPlan | None]:
        """Bring the operands to one of a kernel's `types`, or to float. Add its result's grid.

        A kernel takes one type throughout, so it runs in 16 bits if any side has them.
        """
        grids = [*(view.tensor.grid for view in views), grid_after(result)]
        present = [grid for grid in grids if grid]
        if len(present) < len(grids) or not types:
            return [self.converted(view, None) for view in views], None
        is_wide = "int16" in types and any(grid.dtype.endswith("16") for grid in present)
        *inputs, output = (in_type(grid, "int16" if is_wide else "int8") for grid in present)
        return list(map(self.converted, views, inputs)), output

    def first_operand(self, node: ir.Node, types: Sequence[str]) -> tuple[View, TensorPlan | None]:
        (view,), grid = self.operands([self.view(node.inputs[0])], node.outputs[0], types)
        return view, grid

    def moved(self, value: ir.Value | None) -> View:
        """Return the operand of an operator that only picks values, and so keeps any grid."""
        view = self.view(value)
        grid = view.tensor.grid
        return (
            self.converted(view, in_type(grid, "int8")) if grid and grid.dtype == "uint8" else view
        )


def plan_of(grid: Grid) -> TensorPlan | None:
    """Return a pair's parameters, if they are ones that an activation can have."""
    if grid.scale is None or grid.is_per_axis or grid.dtype not in ("int8", "uint8", "int16"):
        return None
    fields = {"dtype": grid.dtype, "scale": grid.scale.item(), "zero_point": grid.zero_point.item()}
    return TensorPlan.model_validate(fields)


def grid_after(value: ir.Value) -> TensorPlan | None:
    """Return the grid that all readers round the value to, perhaps after clamping it."""
    reader, readers = sole_consumer(value), value.consumers()
    if reader and clamp_bounds(reader):
        return grid_after(reader.outputs[0])
    if value.is_graph_output() or not all(map(is_quantizer, readers)):
        return None
    grids = {plan_of(grid_of(reader)) for reader in readers}
    return grids.pop() if len(grids) == 1 else None


def setting(node: ir.Node, position: int, name: str, default: Any = None) -> Any:
    """Return a list or number that is an input or, in older opsets, an attribute."""
    if (value := operand(node, position)) is None:
        return attribute(node, name, default)
    if (array := real_constant(value)) is None:
        raise Unwritable(f"its input `{name}` is not a constant")
    return array.tolist() if array.size else default
