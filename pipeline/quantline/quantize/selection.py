"""Finding the nodes that a user means by a name, a glob or an operator type."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

import onnx_ir as ir

from quantline.graph.editing import name_of


def matches(pattern: str, names: Iterable[str]) -> bool:
    """A name such as `blocks[0]` matches itself, although it is also a glob."""
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def select_nodes(model: ir.Model, pattern: str, absorbed: Mapping[str, Sequence[str]]) -> list[str]:
    """A fused node also answers to the names of the nodes that it absorbed."""
    return [
        name_of(node)
        for node in model.graph
        if matches(pattern, (name_of(node), node.op_type, *absorbed.get(name_of(node), ())))
    ]
