"""Writing the scales of a model's inputs and outputs into its metadata."""

import filecmp
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, Message

from quantline import io_quant
from quantline.errors import QuantlineError
from quantline.files import replacing, shown
from quantline.graph.editing import name_of
from quantline.signature import Array

_INTEGERS = (ir.AttributeType.INT, ir.AttributeType.INTS)


def stamp(model: ir.Model) -> None:
    """Write the scales into the metadata, replacing any earlier stamp. It reads no weights."""
    try:
        interface = io_quant.trace(_outline(model.graph))
    except io_quant.ModelError as error:
        raise QuantlineError(str(error)) from error
    model.metadata_props[io_quant.STAMP_KEY] = io_quant.stamp_text(interface)


def write_stamped(source: Path, output: Path, interface: io_quant.Interface) -> None:
    """Copy the model with a new stamp, and its external data if `output` is in another folder."""
    try:
        model = onnx.load(source, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise QuantlineError(
            f"{shown(source)} is not a valid ONNX model. Export or download it again."
        ) from error
    kept = [entry for entry in model.metadata_props if entry.key != io_quant.STAMP_KEY]
    del model.metadata_props[:]
    model.metadata_props.extend(kept)
    model.metadata_props.add(key=io_quant.STAMP_KEY, value=io_quant.stamp_text(interface))
    locations = sorted(set(_data_files(model)))
    copies = [copy for location in locations for copy in _copy_of(location, source, output)]
    for old, new in copies:
        with replacing(new) as temporary:
            shutil.copyfile(old, temporary)
    with replacing(output) as temporary:
        temporary.write_bytes(model.SerializeToString())
        if output.exists():
            shutil.copymode(output, temporary)


def _copy_of(location: str, source: Path, output: Path) -> Iterator[tuple[Path, Path]]:
    """Yield the copy that the data file needs, if any."""
    old, new = source.parent / location, output.parent / location
    if output.resolve() in (old.resolve(), new.resolve()):
        raise QuantlineError(f"{shown(output)} is the model's data file. Choose another with -o.")
    if source.parent.resolve() == output.parent.resolve():
        return
    is_inside = all(
        data.resolve().is_relative_to(model.parent.resolve())
        for data, model in ((old, source), (new, output))
    )
    if not is_inside or not old.is_file():
        raise QuantlineError(
            f"The data file {location} is not in the folder of {shown(source)}. Put it there."
        )
    if not new.exists():
        yield old, new
    elif not filecmp.cmp(old, new, shallow=False):
        raise QuantlineError(
            f"The model needs its data in {shown(new)}, which holds something else and is kept. "
            "Choose another folder with -o."
        )


def _data_files(message: Message) -> Iterator[str]:
    if isinstance(message, onnx.TensorProto):
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, content in message.ListFields():
        if field.message_type:
            for child in [content] if isinstance(content, Message) else content:
                yield from _data_files(child)


def _outline(graph: ir.Graph) -> io_quant.Graph:
    outline = io_quant.Graph(inputs=_names(*graph.inputs), outputs=_names(*graph.outputs))
    results = [value for node in graph for value in node.outputs]
    for value in (*graph.inputs, *graph.initializers.values(), *results):
        name, dtype, maker = name_of(value), value.dtype, value.producer()
        is_constant = value.is_initializer() or (maker and maker.op_type == "Constant")
        if is_constant and (tensor := ir.convenience.get_const_tensor(value)) is not None:
            outline.constants[name], dtype = partial(_numbers, tensor), tensor.dtype
        if dtype is not None and isinstance(value.type, ir.TensorType | None):
            outline.dtypes[name] = io_quant.TYPES.get(dtype.value, "undefined")
        if value.shape is not None:
            outline.shapes[name] = [a if isinstance(a, int) else a.value for a in value.shape]
    for node in graph:
        attributes = [a for a in node.attributes.values() if not a.is_ref()]
        numbers = {a.name: np.asarray(a.value).tolist() for a in attributes if a.type in _INTEGERS}
        bodies = [_outline(a.value) for a in attributes if a.type == ir.AttributeType.GRAPH]
        inputs, outputs = _names(*node.inputs), _names(*node.outputs)
        outline.nodes.append(io_quant.Node(node.op_type, inputs, outputs, numbers, bodies))
    return outline


def _names(*values: ir.Value | None) -> list[str]:
    return list(map(name_of, values))


def _numbers(tensor: ir.TensorProtocol) -> Array:
    """Return the values in a type of numpy's own."""
    values = tensor.numpy()
    return values if values.dtype.isbuiltin == 1 else values.astype(np.float32)
