"""Mends what onnxscript 0.7.2 gets wrong as its constant folding turns sequences into tensors."""

import onnx_ir as ir

from quantline.graph.editing import Builder, attribute, is_op, operand
from quantline.graph.qdq import known
from quantline.graph.standardize import opset_of
from quantline.prepare.passes.formula import Formula

_ATTRIBUTES_BEFORE_13 = {"Split": "split", "Squeeze": "axes", "Unsqueeze": "axes"}
_NUM_OUTPUTS_OPSET = 18


def before_folding(model: ir.Model) -> None:
    for node in [node for node in model.graph if is_op(node, "SplitToSequence")]:
        if (sizes := operand(node, 1)) is None:
            _unbind(Formula(Builder(model), node, opset_of(model)))
            model.graph.sort()
        elif sizes.shape:  # ONNX ignores it for listed sizes, and the library does not
            node.attributes.pop("keepdims", None)


def _unbind(f: Formula) -> None:
    """Split into parts of size 1, which the library leaves a sequence."""
    axis = attribute(f.node, "axis", 0)
    if not (f.shape and isinstance(count := f.shape[axis], int) and count):
        return
    names = [f"{f.node.name}_part_{number}" for number in range(count)]
    parts = f.builder.node("Split", [f.x, f.ints([1] * count)], *names, axis=axis).outputs
    if not attribute(f.node, "keepdims", 1):
        parts = [f.over("Squeeze", part, [axis]) for part in parts]
    f.replace_node(f("SequenceConstruct", *parts))


def after_folding(model: ir.Model) -> None:
    """The library writes the newest Split, Squeeze and Unsqueeze, whatever the model's opset."""
    opset = opset_of(model)
    for node in model.graph.all_nodes() if opset < _NUM_OUTPUTS_OPSET else ():
        if is_op(node, "Split"):
            node.attributes.pop("num_outputs", None)  # the parts are equal
        is_too_new = opset < 13 and is_op(node, *_ATTRIBUTES_BEFORE_13)
        if is_too_new and (numbers := known(operand(node, 1))) is not None:
            key = _ATTRIBUTES_BEFORE_13[node.op_type]
            node.attributes[key] = ir.AttrInt64s(key, numbers.ravel().tolist())
            node.resize_inputs(1)
