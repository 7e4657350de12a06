"""Joins a decoder without a cache and one with it under an If, as optimum's merged form does."""

import hashlib

import onnx
from onnx import helper

SWITCH = "use_cache_branch"


def merged(first_step: onnx.ModelProto, later_steps: onnx.ModelProto) -> onnx.ModelProto:
    weights: dict[bytes, onnx.TensorProto] = {}
    outputs = later_steps.graph.output
    choice = helper.make_node(
        "If",
        [SWITCH],
        [output.name for output in outputs],
        name="optimum::if",
        then_branch=_branch(later_steps.graph, "with_past", weights),
        else_branch=_branch(first_step.graph, "no_past", weights),
    )
    switch = helper.make_tensor_value_info(SWITCH, onnx.TensorProto.BOOL, [1])
    inputs = [*later_steps.graph.input, switch]
    graph = helper.make_graph([choice], "merged", inputs, outputs, list(weights.values()))
    return helper.make_model(
        graph, opset_imports=later_steps.opset_import, ir_version=later_steps.ir_version
    )


def _branch(
    graph: onnx.GraphProto, name: str, weights: dict[bytes, onnx.TensorProto]
) -> onnx.GraphProto:
    """Its weights move to `weights`, which holds each once, under the name that it had first."""
    shared_names = {}
    for tensor in graph.initializer:
        content = hashlib.sha256(tensor.raw_data + str(tensor.dims).encode()).digest()
        shared_names[tensor.name] = weights.setdefault(content, tensor).name
    for node in graph.node:
        node.input[:] = [shared_names.get(source, source) for source in node.input]
    return helper.make_graph(graph.node, name, [], graph.output)
