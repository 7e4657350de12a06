"""Convert an NPU model's int8 biases to int32, keeping their real values."""

from functools import partial
from typing import Annotated

import numpy as np
import onnx_ir as ir
import typer

from quantline.errors import QuantlineError, first_and_more
from quantline.graph.layers import is_depthwise
from quantline.graph.qdq import Grid
from quantline.signature import Shapes
from quantline.targets.layer_rules import pairs_saturate
from quantline.tools._command import command_for, run_command
from quantline.tools._converter import Change, Converted, PathLike, convert_file
from quantline.tools._requantize import (
    biases_to_int32,
    find_biases,
    label,
    prepare,
    signed_weights,
    weights_to_uint8,
)


def convert_a8w8_npu_to_a8w8_cpu(
    input: PathLike,
    output: PathLike,
    *,
    uint8_weights: bool = False,
    save_as_external_data: bool = False,
    shapes: Shapes | None = None,
) -> Converted:
    """Store each narrow bias as int32, at input scale × weight scale.

    `uint8_weights` also stores the weights unsigned, so that no CPU's kernels saturate.
    """
    change = partial(_widen_biases, uint8_weights=uint8_weights)
    return convert_file(input, output, change, save_as_external_data, shapes)


def _widen_biases(model: ir.Model, uint8_weights: bool) -> Change:
    builder = prepare(model)
    narrow = [bias for bias in find_biases(model) if bias.grid.dtype != "int32"]
    if not narrow:
        raise QuantlineError(
            "The model has no int8 bias, so it is already in a CPU's form. Use it as it is, or "
            "give a model for the NPU, such as the target ryzenai makes."
        )
    changes, notes = biases_to_int32(narrow, builder)
    if uint8_weights:
        changes += weights_to_uint8(model, builder)
    if risky := [label(layer) for layer, grid in signed_weights(model) if _saturates(layer, grid)]:
        notes.append(
            f"The int8 weights of {first_and_more(risky)} can saturate onnxruntime's kernels on "
            "x86 without VNNI. For such a CPU, add --uint8_weights."
        )
    return Change(model, changes or ["Nothing."], notes)


def _saturates(layer: ir.Node, grid: Grid) -> bool:
    """Tell whether the layer's int8 weights can saturate a kernel on x86 without VNNI."""
    weight = np.asarray(grid.values, np.int16)
    op_type = layer.op_type
    if op_type == "ConvTranspose" or weight.ndim < 2 or is_depthwise(layer, op_type, weight):
        return False
    if grid.node not in layer.predecessors():  # rearranged, so any two may be neighbours
        return bool(np.abs(weight).max(initial=0) > 64)  # half of a pair's 128
    return pairs_saturate(layer, op_type, weight)


command = command_for(
    convert_a8w8_npu_to_a8w8_cpu,
    __doc__,
    uint8_weights=Annotated[
        bool, typer.Option("--uint8_weights", help="Store weights unsigned, for x86 without VNNI.")
    ],
)

if __name__ == "__main__":
    run_command(command)
