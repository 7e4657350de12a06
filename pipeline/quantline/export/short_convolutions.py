"""Gives a short one-axis convolution a second axis, for which onnxruntime has a faster kernel.

With one axis, it unpacks the weights anew in every run. A model that runs step by step has only a
few positions in a run, so that takes half of its time.
"""

import onnx_ir as ir

from quantline.graph.editing import Builder, attribute, take_over
from quantline.graph.layers import Layer
from quantline.prepare.passes.formula import Formula

_MOST_POSITIONS, _LEAST_MACS = 16, 40_000  # below that work, the added nodes cost what it saves
_BLOCK = 16  # with so many input channels, the kernel wants a multiple of 4


def is_short(layer: Layer, macs: float) -> bool:
    """`macs` are those of one run."""
    is_plain = layer.node.op_type == "Conv" and layer.weight.ndim == 3 and layer.groups == 1
    return is_plain and _LEAST_MACS <= macs <= _MOST_POSITIONS * layer.weight.size


def add_second_axis(layer: Layer, builder: Builder) -> None:
    node, result = layer.node, layer.node.outputs[0]
    f = Formula(builder, node, builder.graph.opset_imports[""])
    more = -layer.input_channels % 4 * (layer.input_channels >= _BLOCK)
    for position, value in enumerate(node.inputs[:2]):
        padded = f("Pad", value, f.ints([0, 0, 0, 0, more, 0])) if more else value
        node.replace_input_with(position, f.over("Unsqueeze", padded, [2]))
    for key in ("dilations", "kernel_shape", "strides"):
        if key in node.attributes:
            node.attributes[key] = ir.AttrInt64s(key, [1, *attribute(node, key)])
    if pads := attribute(node, "pads"):
        node.attributes["pads"] = ir.AttrInt64s("pads", [0, pads[0], 0, pads[1]])
    squeezed = f.over("Squeeze", None, [2])
    take_over(result, squeezed)
    result.shape = None
    squeezed.producer().replace_input_with(0, result)  # type: ignore[union-attr]
