"""Loads, saves, serializes and hashes models."""

import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from quantline.errors import QuantlineError
from quantline.files import digest, file_digest, replacing, shown, staging
from quantline.graph import large
from quantline.graph.control_flow import nested
from quantline.graph.editing import all_initializers
from quantline.graph.large import is_heavy, is_large, put_back, weight_bytes, without_weights
from quantline.graph.maps import attach_maps, detach_maps, has_maps
from quantline.graph.sparse import densify
from quantline.graph.streaming import file_pieces
from quantline.signature import Detached

_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph


def load_model(path: Path) -> ir.Model:
    """Load a model with its weights; those of a large model stay mapped from their files."""
    model = open_model(path)
    load_attribute_tensors(model)
    is_mapped = is_large(model)
    try:
        for value in all_initializers(model):
            value.const_value = _loaded(value, is_mapped and value.graph is model.graph)
    except (OSError, ValueError) as error:
        raise QuantlineError(
            f"Cannot read the weights of {shown(path)}: {error}. "
            "Export it again; if it has an external weights file, keep that in the model's folder."
        ) from error
    return model


def as_if_loaded(model: ir.Model) -> ir.Model:
    """Return the graph that saving and loading would give, which shares the model's weights."""
    with without_weights(model) as weights:
        loaded = ir.from_proto(ir.to_proto(model))
    put_back(loaded, weights)
    for value in all_initializers(loaded):
        value.const_value = _loaded(value, stays_mapped=False)
    return loaded


def model_digest(path: Path) -> str:
    """Hash the model file and its external weights."""
    return digest([file_digest(file) for file in (path, *weight_files(path))])


def output_digest(path: Path) -> str:
    """Hash a file that we wrote, with any weights that `save_model` put beside it."""
    data = data_file(path)
    return digest([file_digest(file) for file in (path, data)[: 1 + data.is_file()]])


def weight_files(path: Path) -> list[Path]:
    return sorted({Path(tensor.path) for tensor in _external_tensors_in(path)})


def model_bytes(path: Path) -> int:
    """Return the size of the model file and its external weights."""
    return sum(tensor.nbytes for tensor in _external_tensors_in(path)) + path.stat().st_size


def serialize(model: ir.Model, expose: Iterable[str] = ()) -> bytes:
    """Return the model's bytes, with the named inner tensors as further outputs."""
    if weight_bytes(model) > _MAX_BYTES:
        raise QuantlineError(
            "This step cannot take a model with over 2 GB of weights. Quantize it with "
            "`quantline convert` first, or split it."
        )
    return _as_bytes(nested(model), expose)


def runnable(model: ir.Model, expose: Iterable[str] = ()) -> bytes | Detached:
    """Serialize for a session. The weights are shared, and not copied."""
    with without_weights(model := nested(model)) as weights:
        content = _as_bytes(model, expose)
    arrays = {name: np.ascontiguousarray(tensor.numpy()) for name, tensor in weights.items()}
    return Detached(content, arrays, is_large(model)) if arrays else content


def runnable_file(path: Path) -> Path | bytes | Detached:
    return runnable(load_model(path)) if model_bytes(path) > large.LARGE_BYTES else path


def save_model(model: ir.Model, path: Path, external: bool = False) -> None:
    """Save the model. With `external`, or if it is large, the weights go to `<path>.data`."""
    if not (external or is_large(model)):
        with replacing(path) as temporary, temporary.open("wb") as stream:
            stream.writelines(file_pieces(model))
        return
    with staged_model(model, path, external=True):
        pass


@contextmanager
def staged_model(model: ir.Model, path: Path, external: bool) -> Iterator[Path]:
    """Yield the model's file, saved aside. It reaches `path` only if the block succeeds."""
    with staging(path) as folder:
        staged = folder / path.name
        data = data_file(staged)
        ir.save(model, staged, format="protobuf", external_data=data.name if external else None)
        if has_maps(model):
            proto = onnx.load(staged, format="protobuf", load_external_data=False)
            attach_maps(proto)
            staged.write_bytes(proto.SerializeToString())
        yield staged
        if data.exists():
            path.unlink(missing_ok=True)  # it must never meet the weights of another model
            data.replace(data_file(path))
        staged.replace(path)


def data_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def _as_bytes(model: ir.Model, expose: Iterable[str]) -> bytes:
    proto = ir.to_proto(model)
    present = {output.name for output in proto.graph.output}
    proto.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in dict.fromkeys(expose) if name not in present
    )
    return bytes(proto.SerializeToString())


def open_model(path: Path) -> ir.Model:
    """Read a model's graph, leaving external weights unread until they are used."""
    remedy = "Export the model to ONNX again, or download it again if it was cut short."
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        densify(proto.graph)
        detach_maps(proto)
        model = ir.from_proto(proto)
    except OSError as error:
        raise QuantlineError(
            f"Cannot read the model {shown(path)}: {error.strerror}. Give the path of an .onnx "
            "file; in a config, a relative path starts at the config's own folder."
        ) from error
    except (DecodeError, ValueError, NotImplementedError, ir.serde.SerdeError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, NotImplementedError):
            raise QuantlineError(
                f"{shown(path)} may well be valid, but has something that Quantline cannot read: "
                f"{str(cause).split('. ')[0]}. Export it with plain tensors in that place."
            ) from error
        raise QuantlineError(f"{shown(path)} is not a valid ONNX model. {remedy}") from error
    if not model.graph.outputs:
        raise QuantlineError(f"{shown(path)} holds no ONNX graph. {remedy}")
    _require_inside(model, path)
    return model


def _require_inside(model: ir.Model, path: Path) -> None:
    """Refuse weights outside the model's folder, or a model could make us copy any file."""
    folder = path.absolute().parent
    for tensor in _external_tensors(model):
        tensor.base_dir = folder
        location = str(tensor.location)
        if "\0" in location or not (folder / location).resolve().is_relative_to(folder.resolve()):
            raise QuantlineError(
                f"{shown(path)} names {location!r} for its weights, which lies outside its folder "
                "and is refused. Put the weights file itself beside the model."
            )


def _loaded(value: ir.Value, stays_mapped: bool) -> ir.TensorProtocol | None:
    tensor = value.const_value
    if isinstance(tensor, ir.ExternalTensor):
        array = tensor.numpy()  # maps the file, which shows whether it is whole
        if stays_mapped and is_heavy(tensor):
            return ir.Tensor(array, name=value.name)
        return ir.Tensor(array.copy(), tensor.dtype, name=value.name)
    if isinstance(tensor, ir.TensorProtoTensor) and value.dtype == ir.DataType.FLOAT:
        return ir.Tensor(tensor.numpy(), name=value.name)  # or every look would copy it again
    return tensor


def load_attribute_tensors(model: ir.Model) -> None:
    """Load external attributes, such as a Constant's value, so that saving includes them."""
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


def _external_tensors_in(path: Path) -> list[ir.ExternalTensor]:
    """Each such tensor has the key `location`, and a search is far quicker than parsing."""
    with (
        suppress(OSError, ValueError),  # `open_model` says what is wrong
        path.open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        if content.find(b"location") < 0:
            return []
    return _external_tensors(open_model(path))


def _external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    stored = [value.const_value for value in all_initializers(model)]
    external = [tensor for tensor in stored if isinstance(tensor, ir.ExternalTensor)]
    return external + [tensor for _, _, tensor in _external_attributes(model)]
