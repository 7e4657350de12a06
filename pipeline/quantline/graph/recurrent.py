"""Recurrent layers: an LSTM, GRU or RNN with constant weights."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import attribute, constant, is_op, name_of, operand
from quantline.signature import Array

RECURRENT = ("LSTM", "GRU", "RNN")
WEIGHTS = (1, 2)  # the positions of W, for the input, and of R, for the state
BIAS, LENGTHS, INITIAL_STATE = 3, 4, 5


@dataclass(frozen=True)
class Recurrent:
    node: ir.Node
    weights: tuple[Array, Array]  # each is [directions, gates × hidden, inputs]

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def activations(self) -> list[str]:
        usual = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
        given = attribute(self.node, "activations")
        return [name.title() for name in given or usual[self.node.op_type] * len(self.weights[0])]

    @property
    def has_integer_form(self) -> bool:
        """onnxruntime has a kernel for an LSTM. The others are spelled out, if they are plain."""
        node, bias = self.node, operand(self.node, BIAS)
        is_plain = (
            {*self.activations} <= {"Relu", "Sigmoid", "Tanh"}
            and operand(node, LENGTHS) is None
            and "clip" not in node.attributes
            and (bias is None or constant(bias) is not None)
        )
        return not attribute(node, "layout", 0) and (node.op_type == "LSTM" or is_plain)


def as_recurrent(node: ir.Node) -> Recurrent | None:
    if not is_op(node, *RECURRENT):
        return None
    w, r = (constant(operand(node, position)) for position in WEIGHTS)
    if w is None or r is None or w.dtype != np.float32 or not (w.size and r.size):
        return None
    return Recurrent(node, (w, r)) if np.isfinite(w).all() and np.isfinite(r).all() else None


def find_recurrent(model: ir.Model) -> dict[str, Recurrent]:
    return {layer.name: layer for layer in map(as_recurrent, model.graph) if layer}
