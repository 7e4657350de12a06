"""Puts layout, colour and normalization inside the model."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantline.errors import QuantlineError
from quantline.graph.editing import Builder, name_of
from quantline.prepare.yuv import decode_yuv
from quantline.signature import InputSpec


def add_input_adapters(model: ir.Model, specs: Sequence[InputSpec]) -> dict[str, str]:
    """Add the adapters, and map each adapted input to the tensor that the old graph now reads."""
    builder, inner_names = Builder(model), {}
    by_name = {spec.name: spec for spec in specs}
    for position, value in enumerate(list(model.graph.inputs)):
        spec = by_name.get(name_of(value))  # state has none
        if spec and (spec.is_image or spec.runtime_order or spec.mean or spec.scale):
            if value.is_graph_output():
                raise QuantlineError(
                    f"{spec.name!r} is also an output, so it cannot change its type or meaning. "
                    "Remove its input settings, or export the model without that output."
                )
            outer = _runtime_input(spec, value)
            adapted = _normalized(spec, _in_training_form(spec, outer, builder), builder)
            value.replace_all_uses_with(adapted)
            model.graph.inputs[position] = outer
            inner_names[spec.name] = name_of(adapted)
    model.graph.sort()
    return inner_names


def _runtime_input(spec: InputSpec, original: ir.Value) -> ir.Value:
    shape = original.shape
    if shape is not None and spec.runtime_type == "nv12":
        height, width = shape[2:] if spec.train_layout == "NCHW" else shape[1:3]
        rows = height * 3 // 2 if isinstance(height, int) else f"{spec.name}_rows"
        shape = ir.Shape([shape[0], rows, width])
    elif shape is not None and spec.runtime_order:
        shape = ir.Shape([shape[axis] for axis in spec.runtime_order])
    value = ir.val(spec.name, ir.DataType.from_numpy(spec.runtime_dtype), shape)
    value.doc_string = original.doc_string
    return value


def _in_training_form(spec: InputSpec, value: ir.Value, builder: Builder) -> ir.Value:
    name = spec.name
    if spec.to_yuv and (spec.runtime_type != spec.train_type or spec.video_range):
        return decode_yuv(spec, value, builder)
    if spec.runtime_order:
        back = np.argsort(spec.runtime_order).tolist()
        value = builder.op("Transpose", [value], f"{name}_{spec.train_layout.lower()}", perm=back)
    if spec.swaps_colours:
        order = builder.constant(f"{name}_colour_order", np.array([2, 1, 0], np.int64))
        axis = spec.channel_axis
        value = builder.op("Gather", [value, order], f"{name}_{spec.train_type}", axis=axis)
    if spec.runtime_dtype != spec.dtype:
        value = builder.op("Cast", [value], f"{name}_float", to=ir.DataType.from_numpy(spec.dtype))
    return value


def _normalized(spec: InputSpec, value: ir.Value, builder: Builder) -> ir.Value:
    name = spec.name
    if spec.mean:
        mean = builder.constant(f"{name}_mean", spec.per_channel(spec.mean))
        value = builder.op("Sub", [value, mean], f"{name}_centred")
    if spec.scale:
        scale = builder.constant(f"{name}_scale", spec.per_channel(spec.scale))
        value = builder.op("Mul", [value, scale], f"{name}_normalized")
    return value
