"""Recognizes LayerNorm: (x − mean) / √(variance + ε) · γ + β over the last axis.

onnxscript 0.7.2's rule matches neither of the spellings that the tests hold.
"""

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import attribute, constant, is_op, made_by, operand, sole_consumer
from quantline.prepare.passes.matching import Match, scalar


def match_layer_norm(node: ir.Node) -> Match | None:
    """Match a LayerNorm whose Mul by γ is this node."""
    normal, gamma = _split_off_vector(node, "Mul")
    divide = made_by(normal, "Div")
    if divide is None or gamma is None:
        return None
    centred, root = made_by(divide.inputs[0], "Sub"), made_by(divide.inputs[1], "Sqrt")
    padded = made_by(root.inputs[0], "Add") if root else None
    if centred is None or root is None or padded is None:
        return None
    inner, epsilon = padded.inputs if scalar(padded.inputs[0]) is None else padded.inputs[::-1]
    x = centred.inputs[0]
    mean, variance = _last_axis_mean(centred.inputs[1]), _last_axis_mean(inner)
    if x is None or mean is None or variance is None or mean.inputs[0] is not x:
        return None
    square = made_by(variance.inputs[0], "Pow", "Mul")
    if square is None or not _squares(square, centred.outputs[0]) or scalar(epsilon) is None:
        return None

    nodes, inputs = [mean, centred, square, variance, padded, root, divide, node], [x, gamma]
    shift = sole_consumer(node.outputs[0])
    _, beta = _split_off_vector(shift, "Add")
    if shift is not None and beta is not None and beta.shape == gamma.shape:
        nodes, inputs = [*nodes, shift], [*inputs, beta]
    return Match("LayerNormalization", inputs, nodes, attributes={"epsilon": scalar(epsilon)})


def _split_off_vector(
    node: ir.Node | None, op_type: str
) -> tuple[ir.Value | None, ir.Value | None]:
    for value, other in (node.inputs, node.inputs[::-1]) if node and is_op(node, op_type) else ():
        vector = constant(other)
        if vector is not None and vector.dtype == np.float32 and vector.ndim == 1 < vector.size:
            return value, other
    return None, None


def _squares(node: ir.Node, value: ir.Value) -> bool:
    if node.op_type == "Mul":
        return all(operand is value for operand in node.inputs)
    exponent = constant(node.inputs[1])
    return node.inputs[0] is value and exponent is not None and exponent.ravel().tolist() == [2]


def _last_axis_mean(value: ir.Value | None) -> ir.Node | None:
    node = made_by(value, "ReduceMean")
    if node is None or not attribute(node, "keepdims", 1) or node.inputs[0] is None:
        return None
    given, shape = constant(operand(node, 1)), node.inputs[0].shape
    axes = list(attribute(node, "axes", ()) if given is None else given)
    return node if axes in ([-1], [len(shape) - 1] if shape else [-1]) else None
