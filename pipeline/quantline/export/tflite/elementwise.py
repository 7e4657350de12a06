"""Arithmetic, comparisons and casts, with broadcasting."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from quantline.export.tflite.builder import Builder
from quantline.export.tflite.layout import View, aligned
from quantline.export.tflite.translation import (
    BOTH_WIDTHS,
    ONLY_FLOAT,
    STORED_TYPES,
    Translation,
    Unwritable,
    grid_after,
)
from quantline.graph.editing import attribute
from quantline.graph.qdq import real_constant
from quantline.quantize.plan import TensorPlan

ARITHMETIC = {"Add": "ADD", "Sub": "SUB", "Mul": "MUL", "Div": "DIV"}
EXTREMES = {"Max": "MAXIMUM", "Min": "MINIMUM"}
PREDICATES = {
    "And": "LOGICAL_AND",
    "Equal": "EQUAL",
    "Greater": "GREATER",
    "GreaterOrEqual": "GREATER_EQUAL",
    "Less": "LESS",
    "LessOrEqual": "LESS_EQUAL",
    "Not": "LOGICAL_NOT",
    "Or": "LOGICAL_OR",
}
_ROOTS = {0.5: "SQRT", -0.5: "RSQRT"}


def combine(
    builder: Builder,
    code: str,
    views: Sequence[View],
    kind: TensorPlan | str | None = None,
    activation: str = "NONE",
) -> View:
    """Add an operator that broadcasts its operands against each other."""
    views = aligned(builder, views)
    tensors = [view.tensor for view in views]
    options: dict[str, object] = {}
    if code in ARITHMETIC.values():
        options["fusedActivationFunction"] = activation
    if code in ("ADD", "SUB"):  # otherwise 16-bit scales would have to be powers of two
        options["potScaleInt16"] = False
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    return views[0].of(builder.add(code, tensors, shape, kind, **options))


def arithmetic(t: Translation, node: ir.Node) -> View:
    types = ONLY_FLOAT if node.op_type == "Div" else BOTH_WIDTHS
    views, grid = t.operands(list(map(t.view, node.inputs)), node.outputs[0], types)
    y = combine(t.builder, ARITHMETIC[node.op_type], views, grid)
    t.fusable[node.outputs[0]] = t.builder.producers[y.tensor]
    return y


def extreme(t: Translation, node: ir.Node) -> View:
    views = on_one_grid(t, node)
    return reduce(lambda x, y: combine(t.builder, EXTREMES[node.op_type], [x, y]), views)


def on_one_grid(t: Translation, node: ir.Node) -> list[View]:
    """Return the operands of a node that only picks among them, all on its result's grid."""
    views = [view for view in map(t.moved, node.inputs) if view.tensor.size]
    grids = {view.tensor.grid for view in views}
    if (grid := grid_after(node.outputs[0])) is None and len(grids) == 1:
        return views
    is_integer = any(view.tensor.grid for view in views) and grid and grid.dtype != "uint8"
    return [t.converted(view, grid if is_integer else None) for view in views]


def power(t: Translation, node: ir.Node) -> View:
    exponent = real_constant(node.inputs[1])
    if exponent is not None and exponent.size == 1 and (code := _ROOTS.get(exponent.item())):
        x, grid = t.first_operand(node, BOTH_WIDTHS)
        return x.of(t.builder.add(code, [x.tensor], None, grid))
    x, y = (t.converted(t.view(value), None) for value in node.inputs)
    if exponent is not None:
        y = View.plain(t.builder.constant_like(exponent, x.tensor))
    return combine(t.builder, "POW", [x, y])


def predicate(t: Translation, node: ir.Node) -> View:
    views = [t.converted(t.view(value), None) for value in node.inputs]
    return combine(t.builder, PREDICATES[node.op_type], views, "bool")


def where(t: Translation, node: ir.Node) -> View:
    views = [t.converted(t.view(value), None) for value in node.inputs]
    return combine(t.builder, "SELECT_V2", views, views[1].tensor.dtype)


def cast(t: Translation, node: ir.Node) -> View:
    x, dtype = t.view(node.inputs[0]), ir.DataType(attribute(node, "to")).numpy().name
    if dtype not in STORED_TYPES:
        raise Unwritable(f"it casts to {dtype}")
    if x.tensor.grid and dtype == "float32":  # pixels, whose grid holds them exactly
        return x
    x = t.converted(x, None)
    return x if x.tensor.dtype == dtype else x.of(t.builder.add("CAST", [x.tensor], None, dtype))
