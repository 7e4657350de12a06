"""Which nodes of a plan compute in float."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from quantline.graph.control_flow import is_entry
from quantline.graph.editing import is_op, name_of
from quantline.graph.operands import FLOAT, is_pixels, size_arithmetic
from quantline.quantize.plan import NodePlan
from quantline.targets.schema import Target


def float_nodes(
    model: ir.Model, planned: Mapping[str, NodePlan], target: Target, removed: Collection[str]
) -> list[ir.Node]:
    """Leave out what costs no arithmetic on a device: sizes, and the Cast of 8-bit pixels.

    QNN also converts any other integers straight to a grid. `removed` nodes are not shipped.
    """
    sizes = size_arithmetic(model)
    return [
        node
        for node in model.graph
        if any(value.dtype == FLOAT and not is_pixels(value) for value in node.outputs)
        and not (planned[name_of(node)].is_integer or node in sizes or node.name in removed)
        and not is_entry(node)
        and not (target.one_type_per_node and is_op(node, "Cast"))
    ]
