"""Give a model's four-axis inputs and outputs their channels last."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantline.errors import QuantlineError
from quantline.graph.editing import Builder, attribute, is_op, name_of
from quantline.graph.qdq import grid_before, grid_of, is_dequantizer, is_quantizer
from quantline.signature import Array, Layout, Shapes
from quantline.tools._command import command_for, run_command
from quantline.tools._converter import Change, Converted, PathLike, convert_file

_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_CHANNEL_COUNTS = (1, 3, 4)
_CHANNELS_FIRST = (
    *("AveragePool", "BatchNormalization", "Conv", "ConvInteger", "ConvTranspose", "DepthToSpace"),
    *("GlobalAveragePool", "GlobalMaxPool", "GroupNormalization", "InstanceNormalization", "LRN"),
    *("MaxPool", "QLinearConv", "SpaceToDepth"),
)
_KEEPS_AXES = (
    *("Abs", "Add", "Cast", "Clip", "Concat", "Div", "Elu", "Exp", "Floor", "Gelu", "HardSigmoid"),
    *("HardSwish", "Identity", "LeakyRelu", "Log", "Max", "Min", "Mul", "Neg", "Pad", "Pow"),
    *("PRelu", "Relu", "Resize", "Round", "Sigmoid", "Slice", "Softmax", "Softplus", "Split"),
    *("Sqrt", "Sub", "Tanh", "Where", "Gather", "DynamicQuantizeLinear"),
)


def convert_nchw_to_nhwc(
    input: PathLike,
    output: PathLike,
    *,
    save_as_external_data: bool = False,
    shapes: Shapes | None = None,
) -> Converted:
    """Transpose each four-axis input and output that is not NHWC yet. Names are kept."""
    return convert_file(input, output, _channels_last, save_as_external_data, shapes)


def _channels_last(model: ir.Model) -> Change:
    graph = model.graph
    fed = [value for value in graph.inputs if not value.is_initializer()]
    # An input that is also an output has one name and one shape, and changes as an input.
    given = [value for value in dict.fromkeys(graph.outputs) if not value.is_graph_input()]
    images, maps = ([v for v in values if len(v.shape or ()) == 4] for values in (fed, given))
    if not images and not maps:
        raise QuantlineError(
            "No input or output of the model has four axes, so it has no NCHW layout to change. "
            "Give a model that takes or returns images."
        )
    inputs = [v for v in images if (_layout(v, True) or _layout_by_shape(v)) != "NHWC"]
    usual = "NHWC" if images and not inputs else None  # NHWC inputs suggest NHWC outputs
    outputs = [v for v in maps if (_layout(v, False) or usual or _layout_by_shape(v)) != "NHWC"]
    kept = [_described(v) for v in (*images, *maps) if v not in inputs and v not in outputs]
    if not inputs and not outputs:
        raise QuantlineError(f"The model is already NHWC: {', '.join(kept)}. Use it as it is.")

    names, builder, changes = set(map(name_of, (*inputs, *outputs))), Builder(model), []
    for value in (*inputs, *outputs):
        before = _described(value)
        new = _take_nhwc(value, builder) if value in inputs else _give_nhwc(value, builder)
        changes.append(f"{before} is now {new.shape}.")
    graph.sort()

    def transposed(name: str, array: Array, order: Sequence[int]) -> Array:
        return np.ascontiguousarray(array.transpose(order)) if name in names else array

    return Change(
        model,
        changes,
        [f"Left {described} as it was: it is already NHWC." for described in kept],
        to_input=lambda name, array: transposed(name, array, _TO_NHWC),
        from_output=lambda name, array: transposed(name, array, _TO_NCHW),
    )


def _described(value: ir.Value) -> str:
    return f"{value.name} {value.shape}"


def _layout(start: ir.Value, is_input: bool) -> Layout | None:
    """Infer the layout from the nearest node that has one: after an input, or before an output."""
    by_order: dict[tuple[int, ...], Layout] = (
        {_TO_NCHW: "NHWC", _TO_NHWC: "NCHW"} if is_input else {_TO_NHWC: "NHWC", _TO_NCHW: "NCHW"}
    )
    pending, seen = deque([start]), {start}
    while pending:
        value = pending.popleft()
        for node in value.consumers() if is_input else filter(None, [value.producer()]):
            if is_op(node, *_CHANNELS_FIRST):
                return "NCHW"
            if is_op(node, "Transpose") and tuple(attribute(node, "perm", ())) in by_order:
                return by_order[tuple(attribute(node, "perm"))]
            if is_op(node, *_KEEPS_AXES) or is_quantizer(node) or is_dequantizer(node):
                neighbours = node.outputs if is_input else node.inputs
                fresh = [v for v in neighbours if v is not None and v not in seen]
                seen.update(fresh)
                pending += fresh
    return None


def _layout_by_shape(value: ir.Value) -> Layout:
    _, first, _, last = list(value.shape or ())
    return "NHWC" if last in _CHANNEL_COUNTS and first not in _CHANNEL_COUNTS else "NCHW"


def _nhwc_shape(value: ir.Value) -> ir.Shape:
    shape = value.shape or ir.Shape([None] * 4)
    denotations = [shape.get_denotation(axis) for axis in _TO_NHWC]
    return ir.Shape([shape[axis] for axis in _TO_NHWC], denotations=denotations)


def _take_nhwc(value: ir.Value, builder: Builder) -> ir.Value:
    node = builder.node("Transpose", [None], f"{value.name}_nchw", perm=_TO_NCHW)
    inner = node.outputs[0]
    for reader, position in value.uses():
        reader.replace_input_with(position, inner)
    node.replace_input_with(0, value)
    inner.type, inner.shape, value.shape = value.type, value.shape, _nhwc_shape(value)
    return value


def _give_nhwc(value: ir.Value, builder: Builder) -> ir.Value:
    name, outputs = name_of(value), builder.graph.outputs
    result = builder.op("Transpose", [value], f"{name}_nhwc", perm=_TO_NHWC)
    for original in _final_pair(value):
        result = _repeated(original, result, builder)
    value.name, result.name = builder.free_name(f"{name}_nchw"), name
    result.type, result.shape, result.doc_string = value.type, _nhwc_shape(value), value.doc_string
    for position, output in enumerate(list(outputs)):
        if output is value:
            outputs[position] = result
    return result


def _final_pair(value: ir.Value) -> list[ir.Node]:
    """Return an output's Q/DQ pair. Repeated after the Transpose, it keeps that in integers."""
    last = grid_before(value)
    if last is None or attribute(last.node, "block_size", 0):
        return []
    source = last.node.inputs[0]
    first = source.producer() if source else None
    is_pair = first is not None and is_quantizer(first) and last.same_as(grid_of(first))
    return [first, last.node] if first and is_pair else []


def _repeated(original: ir.Node, source: ir.Value, builder: Builder) -> ir.Value:
    attributes = {key: item.value for key, item in original.attributes.items()}
    if (grid := grid_of(original)).is_per_axis:
        attributes["axis"] = _TO_NHWC.index(grid.axis % 4)
    name = f"{original.outputs[0].name}_nhwc"
    node = builder.node(original.op_type, [source, *original.inputs[1:]], name, **attributes)
    node.domain = original.domain
    return node.outputs[0]


command = command_for(convert_nchw_to_nhwc, __doc__)

if __name__ == "__main__":
    run_command(command)
