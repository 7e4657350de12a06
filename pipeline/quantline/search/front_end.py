"""Finds a front end that takes a logarithm, as a log-mel spectrogram does."""

import onnx_ir as ir

from quantline.graph.editing import is_op, name_of
from quantline.graph.selection import leading_to, nodes_between

# Behind these, the layers are a network's own, and a Log is part of its activation or its head.
_ACTIVATIONS = (
    *("Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "PRelu", "Relu"),
    *("Selu", "Sigmoid", "Softmax", "Softplus", "Tanh"),
)


def before_a_log(model: ir.Model) -> set[str]:
    """Return the nodes that lead to a Log, and follow no activation.

    A Log shows the quiet values as much as the loud ones, and rounded weights leak the loud ones
    into them.
    """
    logs = {name_of(node) for node in model.graph if is_op(node, "Log")}
    activations = {name_of(node) for node in model.graph if is_op(node, *_ACTIVATIONS)}
    return leading_to(model, logs).difference(nodes_between(model, activations, logs))
