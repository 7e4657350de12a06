"""Recognizes hard-swish, hard-sigmoid and GELU in the forms that exporters spell them out in.

onnxscript 0.7.2's rules miss other orders of the factors, rename the fused node, and write a GELU
that is not standard ONNX.
"""

import math

import onnx_ir as ir

from quantline.graph.editing import attribute, is_op, made_by, operand
from quantline.prepare.passes.matching import Match, as_product, close, plus, scalar

_TANH_GAIN = math.sqrt(2 / math.pi)


def match_hard_swish(node: ir.Node) -> Match | None:
    """Match x · clip(x + 3, 0, 6) / 6."""
    product = as_product(node.outputs[0])
    for x, gate in (product.factors, product.factors[::-1]) if len(product.factors) == 2 else ():
        found = _hard_sigmoid(gate)
        if found and found.inputs == [x]:
            return Match("HardSwish", [x], found.nodes + product.nodes, product.gain * found.gain)
    return None


def match_hard_sigmoid(node: ir.Node) -> Match | None:
    """Match clip(x + 3, 0, 6) / 6."""
    product = as_product(node.outputs[0])
    found = _hard_sigmoid(product.factors[0]) if len(product.factors) == 1 else None
    if found is None or not product.nodes or not close(found.gain * product.gain, 1):
        return None
    nodes, slope = found.nodes + product.nodes, {"alpha": 1 / 6, "beta": 0.5}
    return Match("HardSigmoid", found.inputs, nodes, found.gain * product.gain, slope)


def _hard_sigmoid(value: ir.Value) -> Match | None:
    node = made_by(value, "Clip", "HardSigmoid")
    if node is None or (source := node.inputs[0]) is None:
        return None
    if is_op(node, "HardSigmoid"):
        standard = close(attribute(node, "alpha"), 1 / 6) and attribute(node, "beta", 0.5) == 0.5
        return Match("HardSigmoid", [source], [node]) if standard else None
    shifted = plus(source, 3)
    if shifted and scalar(operand(node, 1)) == 0 and scalar(operand(node, 2)) == 6:
        return Match("HardSigmoid", [shifted[1]], [shifted[0], node], gain=6)
    return None


def match_gelu(node: ir.Node) -> Match | None:
    """Match x · (1 + erf(x / √2)) / 2, or x · (1 + tanh(√(2/π) · (x + 0.044715 · x³))) / 2."""
    product = as_product(node.outputs[0])
    for x, gate in (product.factors, product.factors[::-1]) if len(product.factors) == 2 else ():
        shifted = plus(gate, 1)
        curve = made_by(shifted[1], "Erf", "Tanh") if shifted else None
        if shifted is None or curve is None or curve.inputs[0] is None:
            continue
        argument = as_product(curve.inputs[0])
        nodes = [*argument.nodes, curve, shifted[0], *product.nodes]
        if curve.op_type == "Erf":
            if argument.factors == [x] and close(argument.gain, math.sqrt(0.5)):
                return Match("Gelu", [x], nodes, 2 * product.gain)
        elif (cubic := _cubic(argument.factors, x)) and close(argument.gain, _TANH_GAIN):
            return Match("Gelu", [x], cubic + nodes, 2 * product.gain, {"approximate": "tanh"})
    return None


def _cubic(factors: list[ir.Value], x: ir.Value) -> list[ir.Node]:
    """Return the nodes of x + 0.044715 · x³, if that is the one factor."""
    add = made_by(factors[0], "Add") if len(factors) == 1 else None
    others = [term for term in add.inputs if term is not x] if add else []
    if add is None or len(others) != 1 or others[0] is None:
        return []
    term = as_product(others[0])
    if not close(term.gain, 0.044715):
        return []
    power = made_by(term.factors[0], "Pow") if len(term.factors) == 1 else None
    if power and power.inputs[0] is x and scalar(power.inputs[1]) == 3:
        return [power, *term.nodes, add]
    return [*term.nodes, add] if term.factors == [x] * 3 else []


def match_times_one(node: ir.Node) -> Match | None:
    product = as_product(node.outputs[0])
    if product.nodes and len(product.factors) == 1 and product.gain == 1:
        return Match("Identity", product.factors, product.nodes)
    return None
