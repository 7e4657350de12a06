"""Finds what decides the branch of an If, or the turns of a Loop, in a flat model."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from quantline.graph.control_flow import bodies_of, is_entry, is_owner
from quantline.graph.editing import attribute, is_op, name_of

_Sources = dict[ir.Value, Sequence[ir.Value | None]]


def deciding_nodes(model: ir.Model, state: Mapping[str, str]) -> dict[str, list[ir.Node]]:
    """Return for each If and Loop the nodes whose values reach its condition.

    `state` gives the output that an input takes from the step before.
    """
    graph, owners = model.graph, list(filter(is_owner, model.graph))
    outputs = {name_of(value): value for value in graph.outputs}
    sources: _Sources = {v: [outputs.get(state.get(name_of(v), ""))] for v in graph.inputs}
    for owner in owners:
        sources |= _through_bodies(owner)
    found = {}
    for owner in owners:
        body, seen = bodies_of(owner)[0], set[ir.Value]()
        conditions = {"If": body.operands, "Loop": [*body.operands[:2], *body.results[:1]]}
        waiting = list(conditions.get(owner.op_type, ()))
        while waiting:
            if (value := waiting.pop()) is None or value in seen:
                continue
            seen.add(value)
            if value in sources:
                waiting += sources[value]
            elif (maker := value.producer()) and not is_op(maker, "Shape", "Size"):
                waiting += maker.inputs
        makers = (node for node in graph if seen.intersection(node.outputs))
        found[name_of(owner)] = [n for n in makers if not (is_entry(n) or is_owner(n))]
    return found


def _through_bodies(owner: ir.Node) -> _Sources:
    """Return where the owner's results and its bodies' inputs take their values from."""
    bodies, is_loop = bodies_of(owner), owner.op_type == "Loop"
    body = bodies[0]
    sources: _Sources = {own: [outer] for one in bodies for own, outer in one.captured.items()}
    for index, value in enumerate(owner.outputs):
        sources[value] = [one.results[index + is_loop] for one in bodies]
    first = 2 * is_loop  # the turn's number and the condition come before a Loop's own values
    end = len(body.inputs) - attribute(owner, "num_scan_inputs", 0)
    for index, value in enumerate(body.inputs):
        is_carried = first <= index < end
        fed_back = [body.results[index - is_loop]] if is_carried else []
        sources[value] = [*body.operands[index : index + 1], *fed_back]
        if is_carried and index - first < len(owner.outputs):  # there may be no turn at all
            sources[owner.outputs[index - first]] = [value]
    return sources
