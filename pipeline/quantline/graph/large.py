"""Weights that travel beside the graph: that saves copying them, and lifts protobuf's limit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import onnx
import onnx_ir as ir

from quantline.graph.editing import all_initializers, name_of
from quantline.signature import Array

# Half of protobuf's limit. Below it, copies of a model are cheap enough.
LARGE_BYTES = 2**30
_LARGE_TENSOR_BYTES = 2**14


def weight_bytes(model: ir.Model) -> int:
    return sum(v.const_value.nbytes for v in all_initializers(model) if v.const_value is not None)


def is_large(model: ir.Model) -> bool:
    return weight_bytes(model) > LARGE_BYTES


def is_heavy(array: Array | ir.TensorProtocol) -> bool:
    """Tell whether to pass it by reference, which onnxruntime allows for numpy's own types."""
    dtype = array.dtype.numpy() if isinstance(array.dtype, ir.DataType) else array.dtype
    return (
        array.nbytes > _LARGE_TENSOR_BYTES
        and dtype.type.__module__ == "numpy"
        and dtype.kind in "biuf"
    )


def reference_to(name: str, array: Array) -> onnx.TensorProto:
    """Return an initializer that has the array's type and shape, and no data."""
    dtype = ir.DataType.from_numpy(array.dtype)
    return ir.serde.serialize_tensor(_placeholder(name, dtype, array.shape))


@contextmanager
def without_weights(model: ir.Model) -> Iterator[dict[str, ir.TensorProtocol]]:
    """Swap the model's heavy weights for references in the block, and yield them by name."""
    heavy = {
        value: value.const_value
        for value in model.graph.initializers.values()
        if value.const_value is not None and is_heavy(value.const_value)
        if not (value.is_graph_output() or value.is_graph_input())
    }
    try:
        for value, tensor in heavy.items():
            value.const_value = _placeholder(name_of(value), tensor.dtype, tensor.shape.numpy())
        yield {name_of(value): tensor for value, tensor in heavy.items()}
    finally:
        for value, tensor in heavy.items():
            value.const_value = tensor


def put_back(model: ir.Model, weights: Mapping[str, ir.TensorProtocol]) -> None:
    """Restore the weights in a model that was derived from one without them."""
    for name, tensor in weights.items():
        if name in model.graph.initializers:
            model.graph.initializers[name].const_value = tensor


def _placeholder(name: str, dtype: ir.DataType, shape: Sequence[int]) -> ir.ExternalTensor:
    return ir.ExternalTensor("detached", 0, None, dtype, shape=ir.Shape(shape), name=name)
