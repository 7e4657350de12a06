"""Finding the nodes that a user means by a name, a glob or an operator type."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

import onnx_ir as ir

from quantline.graph.editing import name_of
from quantline.graph.layers import body_layers


def matches(pattern: str, names: Iterable[str]) -> bool:
    """A name such as `blocks[0]` matches itself, although it is also a glob."""
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def select_nodes(model: ir.Model, pattern: str, absorbed: Mapping[str, Sequence[str]]) -> list[str]:
    """A fused node also answers to the names of the nodes that it absorbed. Failing all that, a
    node answers to the name of its result. An If, Loop or Scan answers for the layers in it."""
    found = []
    for node in model.graph:
        names = [name_of(node), node.op_type, *absorbed.get(name_of(node), ())]
        names += [n for c in body_layers(node).values() for n in (c.name, c.node.op_type)]
        if matches(pattern, names):
            found.append(name_of(node))
    return found or [name_of(node) for node in model.graph if pattern in map(name_of, node.outputs)]


def nodes_between(model: ir.Model, starts: Collection[str], ends: Collection[str]) -> list[str]:
    """Those on a path from a start to an end, both included."""
    after, before = set(starts), leading_to(model, ends)
    for node in model.graph:
        if any(value and name_of(value.producer()) in after for value in node.inputs):
            after.add(name_of(node))
    return [name for name in map(name_of, model.graph) if name in after and name in before]


def leading_to(model: ir.Model, names: Collection[str]) -> set[str]:
    """The named nodes, and all that they depend on."""
    found = set(names)
    for node in reversed(model.graph):
        if node.name in found:
            found.update(name_of(value.producer()) for value in node.inputs if value is not None)
    return found
