"""Finding the nodes that a user means by a name, a glob or an operator type."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

import onnx_ir as ir

from quantline.graph.control_flow import names_in, scopes_of
from quantline.graph.editing import name_of
from quantline.graph.layers import as_layer
from quantline.graph.operands import subgraphs_of


def matches(pattern: str, names: Iterable[str]) -> bool:
    """Tell whether a name fits the glob, or equals it, as `blocks[0]` may."""
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def select_nodes(model: ir.Model, pattern: str, absorbed: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the nodes whose name or type matches or, failing that, whose result is so named.

    A fused node also answers for the nodes that it absorbed, and a node in a flat body for the
    If, Loop or Scan around it. In a nested model, it is the other way round.
    """
    found, scopes = [], scopes_of(model)
    for node in model.graph:
        names = [name_of(node), node.op_type, *absorbed.get(name_of(node), ())]
        names += names_in(node, scopes[node])
        inner = (as_layer(one) for body in subgraphs_of(node) for one in body.all_nodes())
        names += [name for layer in inner if layer for name in (layer.name, layer.node.op_type)]
        if matches(pattern, names):
            found.append(name_of(node))
    return found or [name_of(node) for node in model.graph if pattern in map(name_of, node.outputs)]


def nodes_between(model: ir.Model, starts: Collection[str], ends: Collection[str]) -> list[str]:
    """Return the nodes on a path from a start to an end, both included."""
    after, before = set(starts), leading_to(model, ends)
    for node in model.graph:
        if any(value and name_of(value.producer()) in after for value in node.inputs):
            after.add(name_of(node))
    return [name for name in map(name_of, model.graph) if name in after and name in before]


def cut_advice(node: ir.Node) -> str:
    """Say which tensors to name in `output_nodes`, to leave out the node and all behind it."""
    tail, graph = {node}, node.graph
    assert graph is not None
    for other in graph:
        if any(value and value.producer() in tail for value in other.inputs):
            tail.add(other)
    read = [value for other in graph if other in tail for value in other.inputs]
    ends = [v for v in (*read, *graph.outputs) if v and v.producer() and v.producer() not in tail]
    names = dict.fromkeys(name_of(v) for v in ends if v.dtype in (ir.DataType.FLOAT, None))
    if not names:
        return "It reads the model's input, so output_nodes cannot cut it off: export without it."
    return f"To cut the model before it, set output_nodes: {json.dumps(list(names))}."


def leading_to(model: ir.Model, names: Collection[str]) -> set[str]:
    """Return the named nodes, and all that they depend on."""
    found = set(names)
    for node in reversed(model.graph):
        if node.name in found:
            found.update(name_of(value.producer()) for value in node.inputs if value is not None)
    return found
