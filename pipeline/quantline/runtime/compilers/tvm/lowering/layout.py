"""Keeps channels last from one layer to the next, by moving transposes down until they cancel."""

import numpy as np
import onnx_ir as ir

from quantline.runtime.compilers.tvm.lowering.operators import (
    Concat,
    Editor,
    Elementwise,
    Reshape,
    View,
    inputs_of,
    maker,
    operator_of,
    shape_of,
    transposition,
)


def transpose_late(editor: Editor) -> None:
    for node in list(editor.graph):
        if node.outputs[0].uses() and (new := _with_transpose_behind(editor, node)):
            node.outputs[0].replace_all_uses_with(new)


def _with_transpose_behind(editor: Editor, node: ir.Node) -> ir.Value | None:
    operator, inputs, result = operator_of(node), inputs_of(node), node.outputs[0]
    if not isinstance(operator, Elementwise | Concat | View | Reshape):
        return None
    shape = shape_of(result)
    if isinstance(operator, Reshape):
        return _shuffled(editor, result)
    orders = [transposition(value) for value in inputs if len(shape_of(value)) == len(shape)]
    if not (order := next(filter(None, orders), None)):
        return None
    back = np.argsort(order).tolist()
    sizes = [shape[axis] for axis in back]
    if isinstance(operator, View):
        if transposition(result):
            return editor.view(inputs[0], operator.axes, shape)
        new = editor.view(inputs[0], [operator.axes[axis] for axis in back], sizes)
    else:
        moved = [_transposed(editor, value, back) for value in inputs]
        same = Concat(order[operator.axis]) if isinstance(operator, Concat) else operator
        new = editor.add(same, moved, sizes, result.dtype)
    return editor.transpose(new, order)


def _transposed(editor: Editor, value: ir.Value, order: list[int]) -> ir.Value:
    if not (shape := shape_of(value)):
        return value
    return editor.transpose(
        editor.reshape(value, [1] * (len(order) - len(shape)) + [*shape]), order
    )


def _shuffled(editor: Editor, result: ir.Value) -> ir.Value | None:
    """Rewrite a channel shuffle (Reshape, Transpose, Reshape) for an image with channels last."""
    (swapped,) = inputs_of(result.producer())
    if transposition(swapped) != [0, 2, 1, 3, 4]:
        return None
    (grouped,) = inputs_of(swapped.producer())
    if not maker(grouped, Reshape):
        return None
    (image,), (batch, groups, each, *sizes) = inputs_of(grouped.producer()), shape_of(grouped)
    is_image = shape_of(image) == shape_of(result) == (batch, groups * each, *sizes)
    if not is_image or transposition(image) != [0, 3, 1, 2]:
        return None
    pixels = editor.reshape(editor.move_axis(image, 1, -1), [batch, *sizes, groups, each])
    pixels = editor.reshape(editor.move_axis(pixels, -1, -2), [batch, *sizes, groups * each])
    return editor.move_axis(pixels, -1, 1)
