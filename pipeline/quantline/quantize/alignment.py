"""Coarsens power-of-two scales until every node's shifts are within the target's bounds.

Scales only grow, so nothing new is clipped and the loop ends.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import name_of
from quantline.graph.layers import find_layers
from quantline.quantize.groups import Group
from quantline.quantize.plan import NodePlan, TensorPlan
from quantline.quantize.weights import LIMIT
from quantline.targets.schema import Shifts
from quantline.targets.shifts import is_swish, layer_bound, operator_bounds, position

_MAX_SCALE = 2.0**64  # x + x in one group can never be mended


def align_shifts(
    model: ir.Model,
    nodes: Mapping[str, NodePlan],
    groups: Sequence[Group],
    tensors: dict[str, TensorPlan],
    shifts: Shifts,
) -> None:
    """Coarsen `tensors` in place. Weights and biases are adjusted when they are stored."""
    group_of = {value: group for group in groups for value in group}
    layers = find_layers(model)
    # The position at which the largest weight just fits; rounding picks that or a finer one.
    weights = {
        name: int(np.floor(np.log2(LIMIT / (np.abs(layer.weight).max() or 1))))
        for name, layer in layers.items()
        if nodes[name].integer_output
    }

    def tensors_to_coarsen(node: ir.Node) -> list[ir.Value]:
        layer = layers.get(name_of(node))
        operands = [value for index in nodes[name_of(node)].inputs if (value := node.inputs[index])]
        operands.append(layer.output if layer else node.outputs[0])
        *inputs, result = (position(tensors[name_of(value)].scale) for value in operands)
        if layer:
            bounds = [layer_bound(inputs[0] + weights[layer.name], result, shifts)]
        else:
            bounds = operator_bounds(node.op_type, inputs, result, shifts, is_swish(node))
        return [operands[bound.to_coarsen] for bound in bounds if bound.to_coarsen is not None]

    rounding = [n for n in model.graph if (p := nodes[name_of(n)]).integer_output and p.inputs]
    changed = True
    while changed:
        changed = False
        for value in (value for node in rounding for value in tensors_to_coarsen(node)):
            if tensors[name_of(value)].source != "fixed":
                for name in map(name_of, group_of[value]):
                    tensors[name] = tensors[name].but(scale=2 * tensors[name].scale)
                changed = changed or tensors[name_of(value)].scale < _MAX_SCALE
