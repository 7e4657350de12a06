"""Moves zero padding into the Conv that follows it.

onnxscript 0.7.2's rule folds the same Pads, but writes its own name into the Conv's metadata and
forgets the Pad's, by which an override may name the Conv.
"""

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import attribute, constant, is_op, made_by, operand, record_absorbed
from quantline.signature import Array


def fold_padding(model: ir.Model) -> None:
    for conv in model.graph:
        pad = made_by(conv.inputs[0], "Pad") if is_op(conv, "Conv") else None
        amounts = _zero_padding(pad) if pad else None
        if pad is None or amounts is None or attribute(conv, "auto_pad", "").startswith("SAME"):
            continue
        total = amounts[:, 2:].ravel() + attribute(conv, "pads", 0)
        conv.attributes.pop("auto_pad", None)
        conv.attributes["pads"] = ir.AttrInt64s("pads", total.tolist())
        conv.replace_input_with(0, pad.inputs[0])
        record_absorbed(conv, [pad])


def _zero_padding(pad: ir.Node) -> Array | None:
    """Return the amounts before and after each axis, if only spatial axes get zeros."""
    amounts, fill = constant(operand(pad, 1)), operand(pad, 2)
    fills_zero = fill is None or ((value := constant(fill)) is not None and not value.any())
    if amounts is None or not fills_zero or operand(pad, 3) is not None:
        return None
    amounts = np.reshape(amounts, (2, -1))
    plain = attribute(pad, "mode", "constant") == "constant"
    return amounts if plain and amounts.min() >= 0 and not amounts[:, :2].any() else None
