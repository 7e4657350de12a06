"""Outputs that are lists of maps from a class to its score, as scikit-learn's models have.

onnx-ir has no type for them. In memory such an output is the tensor of scores, in the order of the
sorted classes, and a note in the metadata. Saving puts the ZipMap back.
"""

import json
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

_NOTE, _DOMAIN = "quantline.map_outputs", "ai.onnx.ml"
_FLOAT = onnx.TensorProto.FLOAT


def has_maps(model: ir.Model) -> bool:
    return _NOTE in model.metadata_props


def forget_maps(model: ir.Model) -> list[str]:
    """Leave the outputs tensors in the model's files too, and return their names."""
    return list(json.loads(model.metadata_props.pop(_NOTE, "{}")))


def detach_maps(model: onnx.ModelProto) -> None:
    graph, classes = model.graph, {}
    outputs = {value.name: value for value in graph.output}
    for node in graph.node:
        if (node.domain, node.op_type) != (_DOMAIN, "ZipMap") or node.output[0] not in outputs:
            continue
        name = node.output[0]
        given: list[Any] = [label for item in node.attribute for label in item.ints]
        given += [label.decode() for item in node.attribute for label in item.strings]
        columns = {label: column for column, label in enumerate(given)}
        classes[name] = sorted(columns)
        outputs[name].type.CopyFrom(helper.make_tensor_type_proto(_FLOAT, None))
        node.domain, node.op_type = "", "Identity"
        del node.attribute[:]
        if classes[name] != given:
            order = np.array([columns[label] for label in classes[name]], np.int64)
            graph.initializer.append(onnx.numpy_helper.from_array(order, f"{name}.class_order"))
            node.op_type = "Gather"
            node.input.append(graph.initializer[-1].name)
            node.attribute.append(helper.make_attribute("axis", -1))
    if classes:
        for described in [value for value in graph.value_info if value.name in classes]:
            graph.value_info.remove(described)
        model.metadata_props.add(key=_NOTE, value=json.dumps(classes))
        if not any(item.domain in ("", "ai.onnx") for item in model.opset_import):
            model.opset_import.add(domain="", version=13)


def attach_maps(model: onnx.ModelProto) -> None:
    graph = model.graph
    for note in [item for item in model.metadata_props if item.key == _NOTE]:
        classes = json.loads(note.value)
        model.metadata_props.remove(note)
        for output in (value for value in graph.output if value.name in classes):
            _attach(graph, output, classes[output.name])
            if not any(item.domain == _DOMAIN for item in model.opset_import):
                model.opset_import.add(domain=_DOMAIN, version=1)


def _attach(graph: onnx.GraphProto, output: onnx.ValueInfoProto, classes: list[int | str]) -> None:
    taken = {name for node in graph.node for name in (node.name, *node.input, *node.output)}
    scores = f"{output.name}_scores"
    while scores in taken or f"{scores}_ZipMap" in taken:
        scores += "_"
    for names in (side for node in graph.node for side in (node.input, node.output)):
        names[:] = [scores if name == output.name else name for name in names]
    are_words = isinstance(classes[0], str)
    node = helper.make_node("ZipMap", [scores], [output.name], f"{scores}_ZipMap", domain=_DOMAIN)
    key = "classlabels_strings" if are_words else "classlabels_int64s"
    node.attribute.append(helper.make_attribute(key, classes))
    graph.node.append(node)
    key_type = onnx.TensorProto.STRING if are_words else onnx.TensorProto.INT64
    entry = helper.make_map_type_proto(key_type, helper.make_tensor_type_proto(_FLOAT, None))
    output.type.CopyFrom(helper.make_sequence_type_proto(entry))
