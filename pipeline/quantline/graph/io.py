"""Models to and from files."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from quantline.errors import QuantlineError
from quantline.files import digest, file_digest, shown, write_atomically

_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph


def load_model(path: Path) -> ir.Model:
    """The model with all its weights in memory, including those in external files."""
    model = open_model(path)
    external = _external_tensors(model)
    if path.stat().st_size + sum(tensor.nbytes for tensor in external) > _MAX_BYTES:
        raise QuantlineError(
            f"{shown(path)} has over 2 GB of weights, which is not supported. "
            "Split the model and convert the parts."
        )
    load_attribute_tensors(model)
    try:
        model = ir.external_data.load_to_model(model) if external else model
        _decode_weights(model)
    except (OSError, ValueError) as error:
        raise QuantlineError(
            f"Cannot read the weights of {shown(path)}: {error}. "
            "Export it again; if it has an external weights file, keep that in the model's folder."
        ) from error
    return model


def model_digest(path: Path) -> str:
    """A hash of the model file and its external weights."""
    return digest([file_digest(file) for file in (path, *weight_files(open_model(path)))])


def weight_files(model: ir.Model) -> list[Path]:
    return sorted({Path(tensor.path) for tensor in _external_tensors(model)})


def model_bytes(path: Path) -> int:
    """The size of the model file and its external weights."""
    return path.stat().st_size + sum(
        tensor.nbytes for tensor in _external_tensors(open_model(path))
    )


def serialize(model: ir.Model, expose: Iterable[str] = ()) -> bytes:
    """The model's bytes, with the named inner tensors as further outputs."""
    proto = ir.to_proto(model)
    present = {output.name for output in proto.graph.output}
    proto.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in dict.fromkeys(expose) if name not in present
    )
    return bytes(proto.SerializeToString())


def save_model(model: ir.Model, path: Path) -> None:
    write_atomically(path, serialize(model))


def open_model(path: Path) -> ir.Model:
    """External weights are read only when they are used."""
    remedy = "Export the model to ONNX again, or download it again if it was cut short."
    try:
        model = ir.load(path, format="protobuf")
    except OSError as error:
        raise QuantlineError(
            f"Cannot read the model {shown(path)}: {error.strerror}. Give the path of an .onnx "
            "file; in a config, a relative path starts at the config's own folder."
        ) from error
    except (DecodeError, ValueError, ir.serde.SerdeError) as error:
        raise QuantlineError(f"{shown(path)} is not a valid ONNX model. {remedy}") from error
    if not model.graph.outputs:
        raise QuantlineError(f"{shown(path)} holds no ONNX graph. {remedy}")
    return model


def _decode_weights(model: ir.Model) -> None:
    """Otherwise every look at a weight would copy it out of the protobuf again."""
    for value in model.graph.initializers.values():
        if isinstance(value.const_value, ir.TensorProtoTensor) and value.dtype == ir.DataType.FLOAT:
            value.const_value = ir.Tensor(value.const_value.numpy(), name=value.name)


def load_attribute_tensors(model: ir.Model) -> None:
    """Such as a Constant's value. Saving would otherwise still refer to the source's file."""
    for node, name, tensor in list(_external_attributes(model)):
        try:
            node.attributes[name] = ir.AttrTensor(name, ir.tensor(tensor.numpy().copy()))
        except (OSError, ValueError) as error:
            raise QuantlineError(
                f"Cannot read the value of {node.name or node.op_type}: {error}. "
                "Keep the model's data file in the model's folder."
            ) from error


def _external_attributes(model: ir.Model) -> Iterator[tuple[ir.Node, str, ir.ExternalTensor]]:
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            for name, item in node.attributes.items():
                if isinstance(item.value, ir.ExternalTensor):
                    yield node, name, item.value


def _external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    stored = [v.const_value for graph in model.graphs() for v in graph.initializers.values()]
    external = [tensor for tensor in stored if isinstance(tensor, ir.ExternalTensor)]
    return external + [tensor for _, _, tensor in _external_attributes(model)]
