"""Moves Quantize and Dequantize across operators that only move or pick values.

Those operators then work on 8-bit tensors, each Quantize stands right behind the arithmetic that
it can be fused with, and each layer finds its input's integers.
"""

from typing import NamedTuple

import onnx_ir as ir

from quantline.graph.editing import constant, sole_consumer
from quantline.runtime.compilers.tvm.lowering.operators import (
    Concat,
    Editor,
    Product,
    Reshape,
    Sliding,
    View,
    dtype_of,
    inputs_of,
    is_formula,
    maker,
    operator_of,
    shape_of,
)


class TensorGrid(NamedTuple):
    scale: float
    zero_point: int
    dtype: ir.DataType


def grid_at(node: ir.Node | None, name: str) -> TensorGrid | None:
    """Return the grid of a Quantize or Dequantize, if it is constant and for the whole tensor."""
    if node is None or not is_formula(node, name):
        return None
    source, *parameters = inputs_of(node)
    scale, zero_point = map(constant, parameters)
    if scale is None or zero_point is None or scale.ndim or zero_point.ndim or not scale > 0:
        return None
    integers = node.outputs[0] if name == "Quantize" else source
    return TensorGrid(float(scale), int(zero_point), dtype_of(integers))


def _only_moves(node: ir.Node | None) -> bool:
    operator = operator_of(node)
    is_max_pool = isinstance(operator, Sliding) and operator.combine == "max"
    return is_max_pool or isinstance(operator, View | Reshape | Concat)


def _again(editor: Editor, node: ir.Node, inputs: list[ir.Value]) -> ir.Value:
    operator = operator_of(node)
    assert operator is not None
    return editor.add(operator, inputs, shape_of(node.outputs[0]))


def dequantize_late(editor: Editor) -> None:
    for node in filter(_only_moves, list(editor.graph)):
        makers = [value.producer() for value in inputs_of(node)]
        grid, *others = {grid_at(one, "Dequantize") for one in makers}
        if grid and not others:
            old, moved = node.outputs[0], _again(editor, node, [inputs_of(m)[0] for m in makers])
            real = editor.formula("Dequantize", moved, *grid[:2], dtype=old.dtype)
            old.replace_all_uses_with(real)


def quantize_early(editor: Editor) -> None:
    """Also drop a Quantize that undoes a Dequantize, or repeats another."""
    made: dict[tuple[ir.Value, TensorGrid], ir.Value] = {}
    grids = {node: grid for node in editor.graph if (grid := grid_at(node, "Quantize"))}
    # Judged before any edit, as replaced nodes still count as readers.
    alone = {
        value
        for node in editor.graph
        for value in node.outputs
        if sole_consumer(value) or len({grids.get(n, n) for n in value.consumers()}) == 1
    }

    def quantized(value: ir.Value, grid: TensorGrid) -> ir.Value:
        node, sources = value.producer(), inputs_of(value.producer())
        if grid_at(node, "Dequantize") == grid:
            return sources[0]
        if (value, grid) not in made:
            # Above a slice, the whole tensor would be quantized for the sake of a part.
            may_rise = isinstance(operator_of(node), Concat) or alone.issuperset(sources)
            if node and value in alone and _only_moves(node) and may_rise:
                made[value, grid] = _again(editor, node, [quantized(x, grid) for x in sources])
            else:
                made[value, grid] = editor.formula("Quantize", value, *grid[:2], dtype=grid.dtype)
        return made[value, grid]

    for node, grid in grids.items():
        node.outputs[0].replace_all_uses_with(quantized(inputs_of(node)[0], grid))


def fold_output_scales(editor: Editor) -> None:
    """Write Quantize(sums·a + b, s) as Quantize(sums·(a / s) + b / s, 1), behind a layer."""

    def divided(value: ir.Value, scale: float) -> ir.Value | None:
        node = value.producer()
        if not (sole_consumer(value) and (is_formula(node, "Add") or is_formula(node, "Mul"))):
            return None
        x, term = inputs_of(node)
        if (values := constant(term)) is None:
            return None
        if is_formula(node, "Add"):
            inner = divided(x, scale)
            return inner and editor.formula("Add", inner, values / scale)
        is_sums = maker(x, Product) or maker(x, Sliding)
        return editor.formula("Mul", x, values / scale, dtype=value.dtype) if is_sums else None

    for node in list(editor.graph):
        grid = grid_at(node, "Quantize")
        if grid and (steps := divided(inputs_of(node)[0], grid.scale)):
            rounded = editor.formula("Quantize", steps, 1, grid.zero_point, dtype=grid.dtype)
            node.outputs[0].replace_all_uses_with(rounded)
