"""Keeps rounding from sending a sample down another branch, or says that it may."""

import onnx_ir as ir

from quantline.errors import first_and_more
from quantline.graph.conditions import deciding_nodes
from quantline.graph.editing import constant, name_of
from quantline.graph.layers import find_layers
from quantline.graph.recurrent import find_recurrent
from quantline.quantize.plan import Choices, NodeChoice
from quantline.workflow.prepare import Prepared
from quantline.workflow.request import Request

# Float is cheap for a small share of a model, and for so little that integers would gain nothing.
_CHEAP_SHARE, _CHEAP_MACS, _CHEAP_WEIGHTS = 0.1, 2**20, 2**16


def with_exact_conditions(request: Request, prepared: Prepared, choices: Choices) -> Choices:
    """A flipped condition is rare and changes the whole result, so few samples cannot show it."""
    config = request.config
    if request.target.integer_only or config.imports_qat or not config.is_integer:
        return choices
    macs, kept = prepared.workload.macs, dict[ir.Node, str]()
    most_macs = max(_CHEAP_MACS, _CHEAP_SHARE * sum(macs.values()))
    most_weights = max(_CHEAP_WEIGHTS, _CHEAP_SHARE * _weight_count(list(prepared.model.graph)))
    asked = {*choices.forced, *choices.widths, *choices.weight_bits}
    for owner, nodes in _decided_by_layers(request, prepared).items():
        joined = dict.fromkeys(nodes, owner) | kept
        is_quick = sum(macs.get(name_of(node), 0) for node in joined) <= most_macs
        is_small = _weight_count(list(joined)) <= most_weights
        if is_quick and is_small and asked.isdisjoint(map(name_of, nodes)):
            kept = joined
    exact = {
        name_of(node): NodeChoice(
            precision="float32", reason=f"it decides the condition of {owner}"
        )
        for node, owner in kept.items()
    }
    return choices.but(nodes=exact | choices.nodes) if exact else choices


def condition_warnings(request: Request, prepared: Prepared, rounded: set[str]) -> list[str]:
    """`rounded` names the nodes that do not compute in float32."""
    return [
        f"The condition of {owner} depends on the rounded values of {first_and_more(names)}. Near "
        "its threshold, a sample may take another path than in the float model, which is too rare "
        "for the report's figures to show. Check many samples with `quantline evaluate`, or "
        "exclude those nodes."
        for owner, nodes in _decided_by_layers(request, prepared).items()
        if (names := [name for name in map(name_of, nodes) if name in rounded])
    ]


def _decided_by_layers(request: Request, prepared: Prepared) -> dict[str, list[ir.Node]]:
    state = {one.input: one.output for one in request.ports.states if one.input}
    if not (found := deciding_nodes(prepared.model, state)):
        return {}
    layers = {*find_layers(prepared.model), *find_recurrent(prepared.model)}
    is_all_rounded = request.target.integer_only
    return {
        owner: nodes
        for owner, nodes in found.items()
        if is_all_rounded or not layers.isdisjoint(map(name_of, nodes))
    }


def _weight_count(nodes: list[ir.Node]) -> int:
    arrays = map(constant, {value for node in nodes for value in node.inputs})
    return sum(array.size for array in arrays if array is not None)
