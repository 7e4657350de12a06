"""Gives a MatMul a plain matrix for its weight, where that is a vector or a stack of one."""

import onnx_ir as ir

from quantline.graph.editing import Builder, constant, is_op, made_by
from quantline.graph.operands import FLOAT
from quantline.graph.standardize import opset_of
from quantline.prepare.passes.formula import Formula


def weights_as_matrices(model: ir.Model) -> None:
    builder = Builder(model)
    for node in [node for node in model.graph if is_op(node, "MatMul")]:
        f = Formula(builder, node, opset_of(model))
        if f.x and f.x.dtype == FLOAT and (result := with_matrix(f)):
            f.replace_node(result)
            squeeze = made_by(result, "Squeeze")
            if squeeze and (product := made_by(squeeze.inputs[0], "MatMul")):
                squeeze.name, product.name = f"{squeeze.name}_squeeze", squeeze.name
    model.graph.sort()


def with_matrix(f: Formula) -> ir.Value | None:
    left, right = map(constant, f.node.inputs)
    if right is None or left is not None:
        return None
    if right.ndim == 1:
        return f.over("Squeeze", f("MatMul", f.x, right[:, None]), [-1])
    is_padded = 2 < right.ndim <= len(f.shape or ()) and set(right.shape[:-2]) == {1}
    return f("MatMul", f.x, right.reshape(right.shape[-2:])) if is_padded else None
