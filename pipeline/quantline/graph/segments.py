"""Cuts a graph into consecutive pieces, so that a run can start in the middle."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from quantline.graph.control_flow import Body, Scope, bodies_of, is_entry, is_owner, scopes_of
from quantline.graph.editing import name_of
from quantline.graph.large import is_heavy, is_large, reference_to
from quantline.graph.operands import subgraphs_of
from quantline.signature import Detached


@dataclass(frozen=True, eq=False)
class Segment:
    model: ir.Model
    nodes: list[ir.Node]
    inputs: list[ir.Value]
    constants: list[ir.Value]
    outputs: list[str]
    is_large: bool  # the whole model

    def key(self, examples: Mapping[str, object]) -> object:
        """Tell its runnable forms apart, as a tensor's rank may depend on the path taken."""
        return self, *(getattr(examples[name_of(value)], "ndim", None) for value in self.inputs)

    def runnable(
        self, examples: Mapping[str, object], replaced: Mapping[str, np.ndarray]
    ) -> bytes | Detached:
        """Serialize the segment as a model of its own.

        Inputs take their types from `examples`, as inference may have left them unknown. `replaced`
        gives some constants other values.
        """
        graph = onnx.GraphProto(name="segment")
        graph.node.extend(map(ir.serde.serialize_node, self.nodes))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.outputs)
        shared = {}
        for value in self.constants:
            assert value.const_value is not None
            array = replaced.get(name_of(value), value.const_value.numpy())
            if is_heavy(array):
                shared[name_of(value)] = np.ascontiguousarray(array)
                graph.initializer.append(reference_to(name_of(value), array))
            else:
                graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
        for value in self.inputs:
            example = examples[name_of(value)]
            if isinstance(example, np.ndarray):
                dtype = ir.DataType.from_numpy(example.dtype)
                value = ir.val(value.name, dtype, [None] * example.ndim)
            graph.input.append(ir.serde.serialize_value(value))
        opsets = [onnx.helper.make_opsetid(*item) for item in self.model.opset_imports.items()]
        proto = onnx.ModelProto(graph=graph, opset_import=opsets, ir_version=self.model.ir_version)
        content = bytes(proto.SerializeToString())
        return Detached(content, shared, self.is_large) if shared else content


@dataclass(frozen=True)
class Block:
    """An If, Loop or Scan of a flat model, with the pieces of each of its bodies."""

    owner: ir.Node
    bodies: list[tuple[Body, "Pieces"]]


Pieces = list[Segment | Block]


def split_after(model: ir.Model, tensors: Collection[str], kept: Collection[str] = ()) -> Pieces:
    """Cut the graph after each of the tensors, so that all its readers are in later segments.

    A flat model is also cut around each body. The segments give the `kept` tensors too.
    """
    scopes, large = scopes_of(model), is_large(model)
    needed = {*map(name_of, model.graph.outputs), *kept}

    def block(owner: ir.Node) -> Block:
        bodies = bodies_of(owner)
        ends = (value for body in bodies for value in (*body.results, *body.entry.inputs))
        needed.update(map(name_of, ends))
        return Block(owner, [(body, pieces(body.entry)) for body in bodies])

    def pieces(scope: Scope) -> Pieces:
        found: Pieces = []
        members = (node for node in model.graph if scopes[node] is scope and not is_entry(node))
        for nodes in reversed(_groups(members, tensors)):
            made = [output for node in nodes for output in node.outputs if output.name]
            outputs = [name_of(output) for output in made if output.name in needed]
            if is_owner(nodes[0]):
                found.append(block(nodes[0]))
            elif outputs:
                read = dict.fromkeys(value for node in nodes for value in _reads(node))
                inputs = [v for v in _without(read, made) if v.const_value is None]
                constants = [value for value in read if value.const_value is not None]
                found.append(Segment(model, nodes, inputs, constants, outputs, large))
                needed.update(map(name_of, inputs))
        return found[::-1]

    return pieces(None)


def _groups(nodes: Iterable[ir.Node], cuts: Collection[str]) -> list[list[ir.Node]]:
    groups: list[list[ir.Node]] = [[]]
    for node in nodes:
        if is_owner(node):
            groups.append([])
        groups[-1].append(node)
        if is_owner(node) or any(output.name in cuts for output in node.outputs):
            groups.append([])
    return list(filter(None, groups))


def _without(values: Iterable[ir.Value], others: Iterable[ir.Value]) -> list[ir.Value]:
    left_out = set(others)
    return [value for value in values if value not in left_out]


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    """Yield the node's inputs, and what its subgraphs take from the node's own graph."""
    yield from filter(None, node.inputs)
    for graph in subgraphs_of(node):
        for inner in graph.all_nodes():
            yield from (v for v in inner.inputs if v is not None and v.graph is node.graph)
