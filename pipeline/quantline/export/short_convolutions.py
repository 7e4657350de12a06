"""Gives a short one-axis convolution a second axis, for which onnxruntime has a faster kernel.

With one axis, it unpacks the weights anew in every run. A model that runs step by step has only a
few positions in a run, so that takes half of its time.
"""

from collections.abc import Callable, Iterable

import onnx_ir as ir

from quantline.graph.editing import Builder, attribute, is_op, sole_consumer, take_over
from quantline.graph.layers import Layer
from quantline.prepare.passes.formula import Formula

_MOST_POSITIONS, _LEAST_MACS = 16, 40_000  # below that work, the added nodes cost what it saves
_BLOCK = 16  # with so many input channels, the kernel wants a multiple of 4


def find_short(layers: Iterable[Layer], macs_of_a_run: Callable[[Layer], float]) -> list[str]:
    """One with less work counts too if it follows another, as it then needs no added node."""
    found: dict[ir.Value | None, str] = {}
    for layer in layers:
        if layer.node.op_type == "Conv" and layer.weight.ndim == 3 and layer.groups == 1:
            least = 0 if layer.input in found else _LEAST_MACS
            if least <= macs_of_a_run(layer) <= _MOST_POSITIONS * layer.weight.size:
                found[_end_of(layer)] = layer.name
    return list(found.values())


def add_second_axis(layers: Iterable[Layer], builder: Builder) -> None:
    """The axis stays from one of them to the next."""
    with_axis: dict[ir.Value | None, ir.Value] = {}
    for layer in layers:
        node, result = layer.node, _end_of(layer)
        f = Formula(builder, node, builder.graph.opset_imports[""])
        more = -layer.input_channels % 4 * (layer.input_channels >= _BLOCK)
        for position, value in enumerate(node.inputs[:2]):
            padded = f("Pad", value, f.ints([0, 0, 0, 0, more, 0])) if more else value
            node.replace_input_with(
                position, with_axis.get(padded) or f.over("Unsqueeze", padded, [2])
            )
        for key in ("dilations", "kernel_shape", "strides"):
            if key in node.attributes:
                node.attributes[key] = ir.AttrInt64s(key, [1, *attribute(node, key)])
        if pads := attribute(node, "pads"):
            node.attributes["pads"] = ir.AttrInt64s("pads", [0, pads[0], 0, pads[1]])
        squeezed = f.over("Squeeze", None, [2])
        take_over(result, squeezed)
        result.shape = node.outputs[0].shape = None
        squeezed.producer().replace_input_with(0, result)  # type: ignore[union-attr]
        with_axis[squeezed] = result


def _end_of(layer: Layer) -> ir.Value:
    """Return its result, or that of a Relu, which the kernel takes in."""
    reader = sole_consumer(layer.output)
    return reader.outputs[0] if reader and is_op(reader, "Relu") else layer.output
