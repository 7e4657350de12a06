"""Finds the nodes that float16 would overflow or underflow in."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import constant, is_op, made_by, name_of

_LIMITS = np.finfo(np.float16)
_HEADROOM = 4  # for data that is louder than the samples
_REDUCTIONS = ("ReduceL1", "ReduceL2", "ReduceProd", "ReduceSum", "ReduceSumSquare")
_GROWING = ("Exp", "Pow", "CumSum", *_REDUCTIONS)
# Whatever these read, their result is of a usual size again.
_NORMALIZING = (
    *("Softmax", "Sigmoid", "Tanh", "Erf", "Log", "Div", "Cos", "Sin", "LayerNormalization"),
    *("Conv", "ConvTranspose", "Gemm", "MatMul"),
)


def at_risk(model: ir.Model, peaks: Mapping[str, float]) -> dict[ir.Node, str]:
    """Return the nodes that fp16 may break, with reasons. `peaks` holds any max |x| seen."""
    risky: dict[ir.Node, str] = {}
    for node, reason in _extreme_nodes(model, for_float16=True).items():
        risky[node] = reason
        if is_op(node, "Pow", "Mul"):  # x − mean(x) of a spelled-out norm would lose its digits
            centring = made_by(node.inputs[0], "Sub")
            mean = made_by(centring.inputs[1], "ReduceMean") if centring else None
            risky |= {part: reason for part in (centring, mean) if part and mean}
    for node in model.graph.all_nodes():
        seen = (peaks.get(name_of(value), 0) for value in (*node.inputs, *node.outputs))
        if max(seen) > float(_LIMITS.max) / _HEADROOM:
            risky.setdefault(node, "values near 65504 were seen")
    return risky


def masked_nodes(model: ir.Model) -> set[ir.Node]:
    """Return the nodes that carry a huge constant, such as an attention mask."""
    return set(_extreme_nodes(model, for_float16=False))


def _extreme_nodes(model: ir.Model, for_float16: bool) -> dict[ir.Node, str]:
    reasons: dict[ir.Node, str] = {}
    hot: dict[ir.Value | None, str] = {}
    for node in model.graph.all_nodes():
        own = _odd_constant(node, for_float16) or (_growth(node) if for_float16 else None)
        reason = own or next((hot[value] for value in node.inputs if value in hot), None)
        if reason is None or is_op(node, "Shape", "Size"):
            continue
        reasons[node] = reason
        divides = is_op(node, "Mul") and any(made_by(v, "Reciprocal") for v in node.inputs)
        if not (divides or is_op(node, *_NORMALIZING)):
            hot.update(dict.fromkeys(node.outputs, reason))
    return reasons


def _growth(node: ir.Node) -> str | None:
    if is_op(node, *_GROWING) or (is_op(node, "Mul") and node.inputs[0] is node.inputs[1]):
        return f"the result of a {node.op_type} can pass 65504"
    return None


def _odd_constant(node: ir.Node, for_float16: bool) -> str | None:
    filling = node.attributes.get_tensor("value") if is_op(node, "ConstantOfShape") else None
    for array in (*map(constant, node.inputs), None if filling is None else filling.numpy()):
        if array is None or array.dtype != np.float32:
            continue
        peak = float(np.abs(array[np.isfinite(array)]).max(initial=0))
        is_tiny = peak < 1 and abs(float(np.float16(peak)) - peak) > 0.01 * peak
        if peak > float(_LIMITS.max) if for_float16 else peak >= 1e4:
            return "a constant is too large"
        if for_float16 and is_tiny:
            return "a constant is too small"
    return None
