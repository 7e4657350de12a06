"""onnxruntime's own operators, for the integer kernels that no standard form reaches.

The standard file computes such a layer in float, and names it in its metadata. A folder that is
compiled for onnxruntime on a CPU gets the other form.
"""

import json
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantline.graph.editing import Builder, constant, is_op, made_by, name_of
from quantline.graph.recurrent import WEIGHTS
from quantline.signature import Array

_KEY, _DOMAIN = "quantline.integer_lstm", "com.microsoft"
_LSTM_INPUTS = 8


def mark_integer_lstms(model: ir.Model, stored_weights: Iterable[str]) -> None:
    """A layer is known by its stored R, whose name is the same inside a body."""
    if names := sorted(stored_weights):
        model.metadata_props[_KEY] = json.dumps(names)


def has_own_operators(model: ir.Model) -> bool:
    return _KEY in model.metadata_props


def with_own_operators(model: ir.Model) -> ir.Model:
    """Return a copy in which the marked layers compute in integers; or, with none, the model."""
    if not has_own_operators(model):
        return model
    model = model.clone()
    marked, builder = model.metadata_props.pop(_KEY), Builder(model)
    for node in [node for node in model.graph.all_nodes() if is_op(node, "LSTM")]:
        w, r = (_stored(node.inputs[position]) for position in WEIGHTS)
        if w and r and json.dumps(r[0]) in marked:
            _as_integer_lstm(node, [w, r], builder)
            model.opset_imports[_DOMAIN] = 1
    passes.RemoveUnusedNodesPass()(model)
    return model


def _stored(weight: ir.Value | None) -> tuple[str, Array, Array] | None:
    """Return the name, the integers and the scales behind a Cast and a Mul."""
    product = made_by(weight, "Mul")
    cast = made_by(product.inputs[0], "Cast") if product else None
    if product is None or cast is None:
        return None
    integers, scales = constant(cast.inputs[0]), constant(product.inputs[1])
    return (
        None if integers is None or scales is None else (name_of(cast.inputs[0]), integers, scales)
    )


def _as_integer_lstm(
    node: ir.Node, weights: list[tuple[str, Array, Array]], builder: Builder
) -> None:
    """The kernel takes each weight transposed, and then the scales and zero points of both."""
    node.domain, node.op_type = _DOMAIN, "DynamicQuantizeLSTM"
    node.attributes.pop("layout", None)
    node.resize_inputs(_LSTM_INPUTS + 4)
    for number, (name, integers, scales) in enumerate(weights):
        grid, zeros = _LSTM_INPUTS + 2 * number, np.zeros(scales.shape[:2], np.int8)
        arrays = {WEIGHTS[number]: integers.swapaxes(1, 2), grid: scales[..., 0], grid + 1: zeros}
        for position, array in arrays.items():
            node.replace_input_with(position, builder.constant(name, array))
