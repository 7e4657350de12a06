"""Attention masks: removes those that mask nothing, and bounds the others for integers."""

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import Builder, constant, is_op, made_by, record_absorbed

_MASKED = -100.0  # exp(−100) is nothing beside any score that is not masked
_SURELY_A_MASK = -1e4
_APPLY_MASKS = ("Add", "Sub", "Where")
_MOVE_MASKS = ("Cast", "Expand", "Flatten", "Reshape", "Slice", "Squeeze", "Unsqueeze")


def bound_masks(model: ir.Model) -> None:
    """Bring a mask's huge values down to what a grid can hold beside the scores."""
    builder = Builder(model)
    for node in list(model.graph):
        for position, value in enumerate(node.inputs if is_op(node, "Mul", *_APPLY_MASKS) else ()):
            if (array := constant(value)) is None or array.dtype != np.float32:
                continue
            sign = -1 if is_op(node, "Sub") and position == 1 else 1
            is_masked = sign * array <= _SURELY_A_MASK
            if is_masked.any() and _only_masks(node.outputs[0]):
                bounded = np.where(is_masked, sign * _MASKED, array)
                node.replace_input_with(position, builder.float32(f"{node.name}_mask", bounded))
    for value in model.graph.inputs:
        if value.dtype == ir.DataType.FLOAT and _is_added_to_scores(value):
            uses, floor = value.uses(), builder.float32(f"{value.name}_floor", _MASKED)
            clipped = builder.op("Clip", [value, floor], f"{value.name}_bounded")
            clipped.type, clipped.shape = value.type, value.shape
            for node, position in uses:
                node.replace_input_with(position, clipped)


def _only_masks(value: ir.Value) -> bool:
    return not value.is_graph_output() and all(
        is_op(node, "Softmax")
        or (is_op(node, *_APPLY_MASKS, *_MOVE_MASKS) and _only_masks(node.outputs[0]))
        for node in value.consumers()
    )


def _is_added_to_scores(value: ir.Value) -> bool:
    return bool(value.uses()) and all(
        _is_added_to_scores(node.outputs[0])
        if is_op(node, *_MOVE_MASKS)
        else is_op(node, "Add") and any(map(_is_finite, node.inputs)) and _only_masks(value)
        for node in value.consumers()
    )


def drop_needless_masking(model: ir.Model) -> None:
    for softmax in model.graph:
        if is_op(softmax, "Softmax"):
            _drop_zero_mask(softmax)
            if _is_finite(softmax.inputs[0]):
                _drop_nan_guards(softmax)


def _drop_zero_mask(softmax: ir.Node) -> None:
    add = made_by(softmax.inputs[0], "Add")
    for scores, mask in (add.inputs, add.inputs[::-1]) if add else ():
        zeros = constant(mask)
        if add and scores and scores.shape is not None and zeros is not None and not zeros.any():
            sizes = zip(zeros.shape[::-1], scores.shape[::-1], strict=False)
            if zeros.ndim <= len(scores.shape) and all(own in (1, size) for own, size in sizes):
                softmax.replace_input_with(0, scores)
                record_absorbed(softmax, [add])


def _is_finite(scores: ir.Value | None) -> bool:
    """Tell whether the scores are a MatMul's result with only finite constants on the way."""
    if node := made_by(scores, "Add", "Mul"):
        return all(_is_finite(value) for value in node.inputs)
    array = constant(scores)
    return bool(made_by(scores, "MatMul") if array is None else np.isfinite(array).all())


def _drop_nan_guards(softmax: ir.Node) -> None:
    """Remove Where(IsNaN(p), 0, p), which only matters for a row that is −∞ throughout."""
    result = softmax.outputs[0]
    for where in result.consumers():
        test = made_by(where.inputs[0], "IsNaN") if is_op(where, "Where") else None
        if test and test.inputs[0] is where.inputs[2] is result:
            fill, guarded = constant(where.inputs[1]), where.outputs[0]
            if fill is not None and not fill.ndim and not guarded.is_graph_output():
                guarded.replace_all_uses_with(result)
                record_absorbed(softmax, [test, where])
