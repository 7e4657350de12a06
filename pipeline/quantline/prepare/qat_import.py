"""QAT import: removes a model's Q/DQ pairs, and keeps their scales."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantline.errors import QuantlineError
from quantline.graph.editing import Builder, is_op, made_by, name_of, take_over
from quantline.graph.layers import find_layers
from quantline.graph.qdq import along, grid_of, is_dequantizer, is_quantizer
from quantline.prepare.passes.constants import fold_constants
from quantline.signature import Array

# These are never negative, or pass on values that were rounded already.
_NEVER_CLAMPED = (
    *("Relu", "Clip", "Sigmoid", "HardSigmoid", "Softmax", "MaxPool"),
    *("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"),
)


@dataclass(frozen=True)
class Scale:
    dtype: str
    scale: float
    zero_point: int


@dataclass(frozen=True)
class QatScales:
    tensors: dict[str, Scale]
    # The largest integer in each row of a layer's weight. Folding a factor into a row keeps it.
    row_peaks: dict[str, Array]

    def weight_scales(self, model: ir.Model) -> dict[str, list[float]]:
        """Return the scales of the layers whose weights still lie on a symmetric 8-bit grid."""
        scales = {}
        for name, layer in find_layers(model).items():
            peaks, rows = self.row_peaks.get(name), layer.rows()
            if peaks is None or len(peaks) != len(rows) or not peaks.any():
                continue
            scale = np.abs(rows).max(axis=1) / np.maximum(peaks, 1)
            scale = np.where(scale > 0, scale, scale.max() or 1)
            steps = rows / scale[:, None]
            on_grid = np.abs(steps - np.rint(steps)).max() < 0.01
            if on_grid and -128.5 < steps.min() <= steps.max() < 127.5:
                is_one = np.allclose(scale, scale[0], rtol=1e-5, atol=0)
                scales[name] = scale[:1].tolist() if is_one else scale.tolist()
        return scales


def import_qat(model: ir.Model) -> QatScales:
    """Turn the model into a float one with dequantized weights, and return its scales."""
    in_steps = model.clone()
    _strip(in_steps, unit_scale=True)
    fold_constants(in_steps)
    layers = find_layers(in_steps)
    peaks = {name: np.abs(layer.rows()).max(axis=1) for name, layer in layers.items()}
    tensors = _strip(model, unit_scale=False)
    return QatScales({name_of(value): grid for value, grid in tensors.items()}, peaks)


def _strip(model: ir.Model, unit_scale: bool) -> dict[ir.Value, Scale]:
    builder = Builder(model)
    tensors: dict[ir.Value, Scale] = {}
    for node in list(filter(is_dequantizer, model.graph)):
        while cast := made_by(node.inputs[0], "Cast", "Identity"):
            node.replace_input_with(0, cast.inputs[0])
        grid, quantizer = grid_of(node), node.inputs[0] and node.inputs[0].producer()
        source = quantizer.inputs[0] if quantizer and is_quantizer(quantizer) else None
        is_per_tensor = not grid.is_per_axis and grid.dtype.endswith(("int8", "int16"))
        if grid.scale is not None and grid.values is not None and grid.scale.ndim < 2:
            scale = along(grid.scale, grid.axis, grid.values.ndim)
            zero = along(grid.zero_point, grid.axis, grid.values.ndim)
            real = (grid.values.astype(np.float64) - zero) * (1 if unit_scale else scale)
            result = builder.float32(f"{node.outputs[0].name}_real", real)
        elif grid.scale is not None and source and is_per_tensor:
            found = Scale(grid.dtype, grid.scale.item(), int(grid.zero_point.item()))
            result = _with_implied_clamp(source, found, builder)
            if node.outputs[0].is_graph_output():
                result = builder.op("Identity", [result], f"{result.name}_output")
            tensors.setdefault(result, found)
        else:
            raise QuantlineError(
                f"{node.name} is not part of a plain Q/DQ pair with a constant scale, so it cannot "
                "be loaded. Export the trained model with such pairs, or give the float model."
            )
        if node.outputs[0].is_graph_output():
            take_over(node.outputs[0], result)
        else:
            node.outputs[0].replace_all_uses_with(result)
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    return tensors


def _with_implied_clamp(source: ir.Value, grid: Scale, builder: Builder) -> ir.Value:
    """Restore the Relu or Clip that a quantizer may have dropped for a grid that starts at 0."""
    limits = np.iinfo(grid.dtype)
    maker = source.producer()
    if grid.zero_point != limits.min or maker is None or is_op(maker, *_NEVER_CLAMPED):
        return source
    ends = (0, (limits.max - limits.min) * grid.scale)
    bounds = [builder.float32(f"{source.name}_bound", end) for end in ends]
    return builder.op("Clip", [source, *bounds], f"{source.name}_clamped")
