"""Writes a model's file piece by piece, since protobuf would hold three copies of the weights."""

from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from quantline.graph.large import without_weights
from quantline.graph.maps import attach_maps

_LENGTH_DELIMITED = 2  # protobuf's wire type for bytes and messages


def file_pieces(model: ir.Model) -> Iterator[bytes | memoryview]:
    """Yield the bytes of the model's file. A message's fields may come in any order."""
    with without_weights(model) as weights:
        proto = ir.to_proto(model)
    attach_maps(proto)
    initializers: list[bytes | memoryview] = []
    for tensor in proto.graph.initializer:
        data: list[bytes | memoryview] = []
        if tensor.name in weights:
            array = weights[tensor.name].numpy()
            raw = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1)
            data = _field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [raw.view(np.uint8).data])
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        content = [tensor.SerializeToString(), *data]
        initializers += _field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, content)
    proto.graph.ClearField("initializer")
    graph = [proto.graph.SerializeToString(), *initializers]
    proto.ClearField("graph")
    yield proto.SerializeToString()
    yield from _field(onnx.ModelProto.GRAPH_FIELD_NUMBER, graph)


def _field(number: int, content: list[bytes | memoryview]) -> list[bytes | memoryview]:
    return [_varint(number << 3 | _LENGTH_DELIMITED) + _varint(sum(map(len, content))), *content]


def _varint(value: int) -> bytes:
    """Seven bits a byte, the lowest first. The eighth says that more follow."""
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
