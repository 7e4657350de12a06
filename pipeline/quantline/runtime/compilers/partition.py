"""Splits a graph into parts that a compiler takes, and parts that it does not."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from quantline.graph.editing import is_op, name_of

# Given a part, the names of the nodes that the compiler refuses.
Refusals = Callable[[ir.Model], set[str]]


@dataclass(frozen=True)
class Part:
    """One of the pieces that run in order. A Q/DQ node is in every part that reads it."""

    supported: bool
    nodes: tuple[str, ...]
    model: ir.Model


def split(model: ir.Model, refusals: Refusals) -> list[Part]:
    """Split the model, asking about each part: a node may pass in one and fail in another."""
    constant = _constant_nodes(model)
    followers = {
        node
        for node in model.graph
        if (node in constant or is_op(node, "QuantizeLinear", "DequantizeLinear"))
        and not any(output.is_graph_output() for output in node.outputs)
    }
    refused: set[ir.Node] = set()
    accepted: set[tuple[ir.Node, ...]] = set()
    while True:
        groups = _groups(model, followers, refused)
        parts, blamed = _parts(model, groups), set()
        for (supported, nodes), part in zip(groups, parts, strict=True):
            if supported and nodes not in accepted:
                if names := refusals(part.model):
                    blamed |= {node for node in nodes if node.name in names}
                else:
                    accepted.add(nodes)
        if not blamed:
            return parts
        for node in blamed:
            if node in constant and node in followers:  # a weight stays with its layer
                refused.update(_leaders_after(node, followers))
            else:
                refused.add(node)
                followers.discard(node)


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """Its inputs, and what its subgraphs take from the node's own graph."""
    for inner in ir.traversal.RecursiveGraphIterator([node]):  # type: ignore[arg-type]
        yield from (v for v in inner.inputs if v is not None and v.graph is node.graph)


def _sources(node: ir.Node) -> Iterator[ir.Node]:
    return (producer for value in reads(node) if (producer := value.producer()))


def _constant_nodes(model: ir.Model) -> set[ir.Node]:
    found: set[ir.Node] = set()
    for node in model.graph:
        if node.op_type.startswith(("Random", "Bernoulli", "Multinomial")):
            continue
        if all(value.is_initializer() or value.producer() in found for value in reads(node)):
            found.add(node)
    return found


def _leaders_after(follower: ir.Node, followers: set[ir.Node]) -> Iterator[ir.Node]:
    for node in follower.graph or ():
        if follower in _sources(node):
            yield from _leaders_after(node, followers) if node in followers else [node]


def _groups(
    model: ir.Model, followers: set[ir.Node], refused: set[ir.Node]
) -> list[tuple[bool, tuple[ir.Node, ...]]]:
    """Group the nodes in turns: even for supported, odd for refused, each as early as can be."""
    turn: dict[ir.Node, int] = {}
    for node in model.graph:
        earliest = max((turn[source] for source in _sources(node)), default=0)
        waits = node not in followers and earliest % 2 != (node in refused)
        turn[node] = earliest + waits
    members: dict[int, set[ir.Node]] = {}
    for node in model.graph:
        pending = [] if node in followers else [node]
        while pending:
            member = pending.pop()
            members.setdefault(turn[node], set()).add(member)
            pending += (source for source in _sources(member) if source in followers)
    return [
        (number % 2 == 0, tuple(node for node in model.graph if node in members[number]))
        for number in sorted(members)
    ]


def _parts(model: ir.Model, groups: list[tuple[bool, tuple[ir.Node, ...]]]) -> list[Part]:
    needed, parts = dict.fromkeys(model.graph.outputs), []
    for supported, nodes in reversed(groups):
        made = dict.fromkeys(output for node in nodes for output in node.outputs)
        taken = [v for v in dict.fromkeys(v for n in nodes for v in reads(n)) if v not in made]
        inputs = [value for value in taken if not value.is_initializer()]
        view = ir.GraphView(
            inputs,
            [value for value in made if value in needed],
            nodes=nodes,
            initializers=[value for value in taken if value.is_initializer()],
            opset_imports=dict(model.opset_imports),
            name="part",
        )
        part = ir.Model(view.clone(), ir_version=model.ir_version)
        parts.append(Part(supported, tuple(map(name_of, nodes)), part))
        needed |= dict.fromkeys(inputs)
    return parts[::-1]
