"""Removes what PyTorch's exporter leaves around a Softmax that no mask can empty."""

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import constant, is_op, made_by, record_absorbed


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
