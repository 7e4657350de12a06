"""Ways in which exporters write a graph, none of which changes its meaning."""

import numpy as np
import onnx
from onnx import helper

from generated.draft import graphs_of

# Some are names that a quantizer might choose for what it adds.
_SUFFIXES = ("_scale", "_zero_point", "_quantized", "_q", "_dq", "_float", "_1", ":0")
_AWKWARD = (
    "/model/layer.{}/Conv",
    "{}",
    "a b[{}]*",
    "层{}",
    "../{}",
    "<b>{}&\"'",
    "re:({}",
    "x" * 300 + "{}",
)


def add_quirks(model: onnx.ModelProto, random: np.random.Generator) -> None:
    if random.random() < 0.4:
        _rename_tensors(model.graph, random)
    storage = random.random()
    if storage < 0.2:
        _use_constant_nodes(model)
    elif storage < 0.4:
        _list_initializers_as_inputs(model)
    _name_nodes(model.graph, random)
    if random.random() < 0.3:
        model.CopyFrom(onnx.shape_inference.infer_shapes(model))


def _rename_tensors(graph: onnx.GraphProto, random: np.random.Generator) -> None:
    graphs = list(graphs_of(graph))
    nodes = [node for g in graphs for node in g.node]
    holders = [item for g in graphs for item in (*g.input, *g.initializer)]
    old = [*(item.name for item in holders), *(name for node in nodes for name in node.output)]
    new: dict[str, str] = {}
    for index, name in enumerate(dict.fromkeys(filter(None, old))):
        derived = str(random.choice([*new.values(), "x"])) + str(random.choice(_SUFFIXES))
        is_free = derived not in new.values() and random.random() < 0.5
        new[name] = derived if is_free else str(random.choice(_AWKWARD)).format(index)
    holders += [item for g in graphs for item in g.output]
    for item in holders:
        item.name = new[item.name]
    for node in nodes:
        node.input[:] = [name and new[name] for name in node.input]
        node.output[:] = [name and new[name] for name in node.output]


def _use_constant_nodes(model: onnx.ModelProto) -> None:
    graph, opset = model.graph, model.opset_import[0].version
    # Before opset 9, a Constant holds floats only.
    moved = [t for t in graph.initializer if opset >= 9 or t.data_type == onnx.TensorProto.FLOAT]
    for tensor in moved:
        graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
        graph.initializer.remove(tensor)


def _list_initializers_as_inputs(model: onnx.ModelProto) -> None:
    for tensor in model.graph.initializer:
        value = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        model.graph.input.append(value)
    if model.opset_import[0].version <= 8:
        model.ir_version = 3


def _name_nodes(graph: onnx.GraphProto, random: np.random.Generator) -> None:
    style = random.integers(6)
    for index, node in [pair for g in graphs_of(graph) for pair in enumerate(g.node)]:
        awkward = str(random.choice(_AWKWARD)).format(index)
        own = f"{node.op_type}_{index}"
        node.name = ("", node.op_type, node.output[0], awkward, own, own * (index % 2))[style]
