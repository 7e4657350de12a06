"""Peeling nodes off a model's inputs and outputs, for the application to do their work."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantline.graph.editing import (
    Builder,
    attribute,
    constant,
    is_op,
    made_by,
    name_of,
    sole_consumer,
)
from quantline.graph.standardize import infer_shapes
from quantline.graph.versions import ir_version_for

REMOVABLE = ("QuantizeLinear", "DequantizeLinear", "Transpose", "Cast", "Reshape", "Softmax")
Wanted = Callable[[ir.Node], bool]


@dataclass(frozen=True)
class Removal:
    """What was removed, as models whose inputs and outputs follow the remaining model's order."""

    input_steps: ir.Model
    output_steps: ir.Model
    nodes: list[ir.Node]
    names: set[str]  # of those nodes and of their results


def leading_nodes(value: ir.Value, wanted: Wanted) -> Iterator[ir.Node]:
    """Yield the wanted nodes in a row from a graph input."""
    while (node := sole_consumer(value)) and _can_remove(node, wanted):
        value = node.outputs[0]
        if value.is_graph_output() or not _is_described(value):
            return
        yield node


def trailing_nodes(value: ir.Value, wanted: Wanted) -> Iterator[ir.Node]:
    """Yield the wanted nodes in a row from a graph output, backwards."""
    while (node := value.producer()) and _can_remove(node, wanted):
        source = node.inputs[0]
        if source is None or source.producer() is None or source.is_graph_output():
            return
        if not _is_described(source):
            return
        yield node
        if sole_consumer(source) is not node:
            return
        value = source


def joined_parts(output: ir.Value) -> list[ir.Value]:
    """Return what a Concat joins into this output, if each part could be an output of its own."""
    concat = made_by(output, "Concat")
    parts = [value for value in concat.inputs if value] if concat and not output.uses() else []
    are_free = all(part.producer() and not part.is_graph_output() for part in parts)
    return parts if are_free and len(set(parts)) == len(parts) > 1 else []


def remove_port_nodes(
    model: ir.Model, leading: Wanted, trailing: Wanted, splits: Collection[str] = ()
) -> Removal:
    """Remove the wanted nodes at both ends, in place. Inputs and outputs keep their names.

    Each output in `splits` gives way to its parts, which are numbered after it.
    """
    infer_shapes(model)
    graph = model.graph
    joins = [_split(model, output) for output in list(graph.outputs) if output.name in splits]
    results = {node: name_of(node.outputs[0]) for node in graph}
    fronts = [list(leading_nodes(value, leading)) for value in graph.inputs]
    input_steps = _as_model(model, list(zip(graph.inputs, fronts, strict=True)))
    for position, chain in enumerate(fronts):
        if chain:
            old, inner = graph.inputs[position], chain[-1].outputs[0]
            new = ir.Value(name=old.name, type=inner.type, shape=inner.shape)
            inner.replace_all_uses_with(new)
            graph.remove(chain, safe=True)
            graph.inputs[position] = new

    backs = [list(trailing_nodes(value, trailing))[::-1] for value in graph.outputs]
    starts = [(c and c[0].inputs[0]) or v for v, c in zip(graph.outputs, backs, strict=True)]
    output_steps = _as_model(model, list(zip(starts, backs, strict=True)))
    _join_again(output_steps.graph, joins)
    for position, (start, chain) in enumerate(zip(starts, backs, strict=True)):
        if chain:
            old, graph.outputs[position] = graph.outputs[position], start
            start.name, old.name = old.name, start.name  # inner readers may still need the old one
    passes.RemoveUnusedNodesPass()(model)
    nodes = [node for chain in fronts + backs for node in chain]
    names = {*map(name_of, nodes), *(results[node] for node in nodes)}
    return Removal(input_steps, output_steps, nodes, names)


def _split(model: ir.Model, output: ir.Value) -> tuple[slice, int]:
    """Return where the parts now stand among the outputs, and the axis that joined them."""
    graph, concat, parts = model.graph, output.producer(), joined_parts(output)
    assert concat is not None
    start, builder = graph.outputs.index(output), Builder(model)
    for number, part in enumerate(parts):
        part.name = builder.free_name(f"{output.name}_{number}")
    graph.outputs[start : start + 1] = parts
    graph.remove(concat, safe=True)
    return slice(start, start + len(parts)), attribute(concat, "axis")


def _join_again(steps: ir.Graph, joins: Sequence[tuple[slice, int]]) -> None:
    for where, axis in reversed(joins):
        parts = steps.outputs[where]
        shape = ir.Shape([None] * len(parts[0].shape or ()))
        whole = ir.Value(name=f"joined_{where.start}", type=parts[0].type, shape=shape)
        steps.append(ir.node("Concat", parts, {"axis": axis}, outputs=[whole]))
        steps.outputs[where] = [whole]


def _can_remove(node: ir.Node, wanted: Wanted) -> bool:
    settled = all(value is None or constant(value) is not None for value in node.inputs[1:])
    return is_op(node, *REMOVABLE) and settled and wanted(node)


def _is_described(value: ir.Value) -> bool:
    return value.dtype is not None and value.shape is not None


def _as_model(model: ir.Model, chains: Sequence[tuple[ir.Value, Sequence[ir.Node]]]) -> ir.Model:
    graph = ir.Graph([], [], nodes=[], opset_imports={"": model.opset_imports[""]}, name="steps")
    for position, (start, chain) in enumerate(chains):
        value = ir.Value(name=f"in_{position}", type=start.type, shape=start.shape)
        graph.inputs.append(value)
        for step, node in enumerate(chain):
            inputs = [value, *(_copied(operand, graph) for operand in node.inputs[1:])]
            value = ir.Value(name=f"step_{position}_{step}")
            attributes = node.attributes.values()
            graph.append(ir.Node("", node.op_type, inputs, attributes, outputs=[value]))
        end = chain[-1].outputs[0] if chain else start
        output = ir.Value(name=f"out_{position}", type=end.type, shape=end.shape)
        graph.append(ir.Node("", "Identity", [value], outputs=[output]))
        graph.outputs.append(output)
    return ir.Model(graph, ir_version=ir_version_for(model.opset_imports[""]))


def _copied(value: ir.Value | None, graph: ir.Graph) -> ir.Value | None:
    if value is not None and value.name not in graph.initializers:
        graph.register_initializer(ir.Value(name=value.name, const_value=value.const_value))
    return value and graph.initializers[name_of(value)]
