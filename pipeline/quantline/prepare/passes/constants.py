"""Constant folding."""

import math

import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantline.graph.editing import attribute, is_op
from quantline.graph.standardize import name_nodes
from quantline.prepare.passes import sequences

_SIZE_LIMIT = 2**28  # the default leaves operations on weights unfolded
_MAX_BROADCAST = 4096


def fold_constants(model: ir.Model) -> None:
    from onnxscript import optimizer

    _share_transposes(model)
    for _ in range(4):  # a folded shape can make further shapes known
        sequences.before_folding(model)
        folded = optimizer.fold_constants_ir(
            model,
            onnx_shape_inference=True,
            input_size_limit=_SIZE_LIMIT,
            output_size_limit=_SIZE_LIMIT,
            should_fold=_unless_it_grows,
        )
        sequences.after_folding(model)
        passes.RemoveUnusedNodesPass()(model)
        if not folded.modified:
            break
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.IdentityEliminationPass()(model)
    if not any(value.is_graph_output() for value in model.graph.inputs):  # it would rename them
        passes.OutputFixPass()(model)
    name_nodes(model)
    passes.NameFixPass()(model)
    for value in model.graph.initializers.values():
        value.metadata_props.pop(optimizer.FOLDED_FROM_KEY, None)


def _share_transposes(model: ir.Model) -> None:
    """Transpose a weight once for all the layers that share it, so that they still do."""
    for weight in model.graph.initializers.values():
        first: dict[tuple[int, ...], ir.Value] = {}
        for node in weight.consumers():
            result = node.outputs[0]
            if (
                is_op(node, "Transpose")
                and node.graph is model.graph
                and not result.is_graph_output()
            ):
                same = first.setdefault(tuple(attribute(node, "perm", ())), result)
                if same is not result:
                    result.replace_all_uses_with(same)
    model.graph.sort()


def _unless_it_grows(node: ir.Node) -> bool | None:
    """Refuse to store a large broadcast, unless it is a weight; the library decides the rest."""
    if node.op_type == "Transpose":
        return True  # also where another node shares the weight
    if node.op_type not in ("ConstantOfShape", "Expand", "Tile"):
        return None
    shape = node.outputs[0].shape
    if shape is None or not shape.is_static():
        return False
    return math.prod(shape.numpy()) <= _MAX_BROADCAST or _is_weight(node.outputs[0])


def _is_weight(value: ir.Value) -> bool:
    is_matrix = value.shape is not None and value.shape.rank() == 2
    layers = ("Conv", "ConvTranspose", "Gemm", *["MatMul"] * is_matrix)
    return any(
        (index > 0 and is_op(node, *layers))
        or (index == 0 and is_op(node, "Reshape", "Transpose") and _is_weight(node.outputs[0]))
        for node, index in value.uses()
    )
