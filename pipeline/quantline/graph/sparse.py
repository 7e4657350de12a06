"""Makes sparse constants dense, as onnxruntime does on loading. onnx-ir would lose them."""

import math

import numpy as np
import onnx
from onnx import numpy_helper

_MAX_BYTES = 2**31


def densify(graph: onnx.GraphProto) -> None:
    graph.initializer.extend(map(_dense, graph.sparse_initializer))
    names = {sparse.values.name for sparse in graph.sparse_initializer}
    del graph.sparse_initializer[:]
    for values in (graph.input, graph.value_info) if names else ():
        for described in [value for value in values if value.name in names]:
            values.remove(described)  # it may have the sparse type
    for node in graph.node:
        for item in node.attribute:
            if item.type == item.GRAPH:
                densify(item.g)
            elif item.type == item.SPARSE_TENSOR and node.op_type == "Constant":
                item.CopyFrom(onnx.helper.make_attribute("value", _dense(item.sparse_tensor)))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    """The indices are either positions in the flat tensor, or a row of coordinates each."""
    name, shape = sparse.values.name, tuple(sparse.dims)
    if any(map(onnx.external_data_helper.uses_external_data, (sparse.values, sparse.indices))):
        raise NotImplementedError(f"the sparse tensor {name!r} has its data in another file")
    values = numpy_helper.to_array(sparse.values)
    if math.prod(shape) * values.itemsize >= _MAX_BYTES:
        raise NotImplementedError(f"the sparse tensor {name!r} would fill over 2 GB")
    dense = np.full(shape, "" if values.dtype == object else 0, values.dtype)
    if values.size:
        indices = numpy_helper.to_array(sparse.indices)
        try:
            dense[np.unravel_index(indices, shape) if indices.ndim == 1 else (*indices.T,)] = values
        except IndexError as error:
            raise ValueError(f"{name!r} has an index outside its shape") from error
    return numpy_helper.from_array(dense, name)
