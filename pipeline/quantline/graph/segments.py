"""Cuts a graph into consecutive pieces, so that a run can start in the middle."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from quantline.graph.editing import name_of
from quantline.graph.large import is_heavy, is_large, reference_to
from quantline.graph.operands import subgraphs_of
from quantline.signature import Detached


@dataclass(frozen=True)
class Segment:
    model: ir.Model
    nodes: list[ir.Node]
    inputs: list[ir.Value]
    constants: list[ir.Value]
    outputs: list[str]
    is_large: bool  # the whole model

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


def split_after(model: ir.Model, tensors: Collection[str]) -> list[Segment]:
    """Cut the graph after each of the tensors, so that all its readers are in later segments."""
    groups: list[list[ir.Node]] = [[]]
    for node in model.graph:
        groups[-1].append(node)
        if any(output.name in tensors for output in node.outputs):
            groups.append([])
    needed, large = set(model.graph.outputs), is_large(model)
    segments = []
    for nodes in reversed(groups):
        made = {output for node in nodes for output in node.outputs}
        read = [v for v in dict.fromkeys(v for n in nodes for v in _reads(n)) if v not in made]
        outputs = [name_of(output) for node in nodes for output in node.outputs if output in needed]
        if outputs:
            inputs = [value for value in read if value.const_value is None]
            constants = [value for value in read if value.const_value is not None]
            segments.append(Segment(model, nodes, inputs, constants, outputs, large))
            needed.update(inputs)
    return segments[::-1]


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    """Yield the node's inputs, and what its subgraphs take from the node's own graph."""
    yield from filter(None, node.inputs)
    for graph in subgraphs_of(node):
        for inner in graph.all_nodes():
            yield from (v for v in inner.inputs if v is not None and v.graph is node.graph)
