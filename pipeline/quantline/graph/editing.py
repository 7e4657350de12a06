"""Helpers that read a graph's nodes and values, and a builder that adds new ones."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from quantline.signature import Array

_ABSORBED = "quantline.absorbed"


def name_of(item: ir.Node | ir.Value | None) -> str:
    return "" if item is None else item.name or ""


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def constant(value: ir.Value | None) -> Array | None:
    """Return the value's content, if it is an initializer."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if is_op(node, *op_types) else None


def activations_of(graph: ir.Graph) -> list[ir.Value]:
    """Return the graph's inputs, then the outputs of its nodes."""
    return [*graph.inputs, *(value for node in graph for value in node.outputs)]


def all_initializers(model: ir.Model) -> list[ir.Value]:
    return [value for graph in model.graphs() for value in graph.initializers.values()]


def remove_if_unused(initializer: ir.Value) -> bool:
    if initializer.graph is None or initializer.uses() or initializer.is_graph_output():
        return False
    del initializer.graph.initializers[name_of(initializer)]
    return True


def sole_consumer(value: ir.Value) -> ir.Node | None:
    """Return the one node of the same graph that reads the value, if nothing else sees it."""
    consumers = value.consumers()
    if len(consumers) != 1 or value.is_graph_output() or consumers[0].graph is not value.graph:
        return None
    return consumers[0]


def absorbed_names(node: ir.Node) -> list[str]:
    """Return the names of the nodes that were fused into this one."""
    return list(node.meta.get(_ABSORBED, []))


def record_absorbed(survivor: ir.Node, nodes: Iterable[ir.Node]) -> None:
    names = [name for node in nodes for name in (name_of(node), *absorbed_names(node))]
    survivor.meta[_ABSORBED] = absorbed_names(survivor) + [n for n in names if n != survivor.name]


def take_over(old: ir.Value, new: ir.Value) -> None:
    """Let `new` replace `old` for all readers, and swap their names to keep the interface."""
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.name, new.name = new.name, old.name
    new.type, new.shape = old.type, old.shape


class Builder:
    """Adds nodes and constants under names that are free. Sort the graph afterwards."""

    def __init__(self, model: ir.Model) -> None:
        self.graph = model.graph
        self._taken: set[str] = set()
        for graph in model.graphs():
            self._taken.update(map(name_of, (*graph.inputs, *graph.initializers.values())))
            for node in graph:
                self._taken.update([name_of(node), *map(name_of, node.outputs)])

    def within(self, graph: ir.Graph) -> "Builder":
        """Return a builder for a subgraph of the same model."""
        builder = copy.copy(self)
        builder.graph = graph
        return builder

    def free_name(self, wanted: str) -> str:
        name, count = wanted, 1
        while name in self._taken:
            count += 1
            name = f"{wanted}_{count}"
        self._taken.add(name)
        return name

    def float32(self, name: str, values: ArrayLike) -> ir.Value:
        return self.constant(name, np.asarray(values, np.float32))

    def constant(self, name: str, array: Array) -> ir.Value:
        tensor = ir.tensor(array.copy(order="C"), name=self.free_name(name))
        value = ir.val(tensor.name, tensor.dtype, ir.Shape(array.shape), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def node(
        self, op_type: str, inputs: Sequence[ir.Value | None], *outputs: str, **attributes: Any
    ) -> ir.Node:
        values = [ir.Value(name=self.free_name(output)) for output in outputs]
        name = self.free_name(f"{outputs[0]}_{op_type}")
        node = ir.node(op_type, inputs, attributes, outputs=values, name=name)
        self.graph.append(node)
        return node

    def op(
        self, op_type: str, inputs: Sequence[ir.Value | None], output: str, **attributes: Any
    ) -> ir.Value:
        return self.node(op_type, inputs, output, **attributes).outputs[0]
