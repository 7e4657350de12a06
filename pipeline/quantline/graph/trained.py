"""Takes the Q/DQ pairs out of a model trained with them, and keeps what they say."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantline.errors import QuantlineError
from quantline.graph.editing import Builder, attribute, constant, is_op, name_of, operand, take_over
from quantline.graph.layers import find_layers
from quantline.graph.passes.constants import fold_constants
from quantline.signature import Array


@dataclass(frozen=True)
class Grid:
    dtype: str
    scale: float
    zero_point: int


@dataclass(frozen=True)
class Trained:
    tensors: dict[str, Grid]
    # The largest integer in each row of a layer's weight. Folding a factor into a row keeps it.
    row_peaks: dict[str, Array]

    def weight_scales(self, model: ir.Model) -> dict[str, list[float]]:
        """For the layers whose weights still lie on a symmetric 8-bit grid."""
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


def strip_pairs(model: ir.Model) -> Trained:
    """Leaves the float model, with the weights as their integers stand for them."""
    in_steps = model.clone()
    _strip(in_steps, unit_scale=True)
    fold_constants(in_steps)
    peaks = {
        name: np.abs(layer.rows()).max(axis=1) for name, layer in find_layers(in_steps).items()
    }
    tensors = _strip(model, unit_scale=False)
    return Trained({name_of(value): grid for value, grid in tensors.items()}, peaks)


def _strip(model: ir.Model, unit_scale: bool) -> dict[ir.Value, Grid]:
    builder = Builder(model)
    tensors: dict[ir.Value, Grid] = {}
    for node in [node for node in model.graph if node.op_type == "DequantizeLinear"]:
        stored, scale, zero_point = (
            node.inputs[0],
            _known(operand(node, 1)),
            _known(operand(node, 2)),
        )
        while (cast := stored and stored.producer()) and is_op(cast, "Cast", "Identity"):
            stored = cast.inputs[0]
        quantizer = stored.producer() if stored else None
        source = (
            quantizer.inputs[0] if quantizer and quantizer.op_type == "QuantizeLinear" else None
        )
        values = _known(source or stored)
        is_plain = scale is not None and not attribute(node, "block_size", 0)
        if scale is None or not is_plain or (values is None and (source is None or scale.size > 1)):
            raise QuantlineError(
                f"{node.name} is not part of a plain Q/DQ pair with a constant scale, so it cannot "
                "be loaded. Export the trained model with such pairs, or give the float model."
            )
        if zero_point is None:
            zero_point = np.zeros(
                scale.shape, np.uint8 if source or values is None else values.dtype
            )
        if values is not None:
            shape = [
                -1 if axis == attribute(node, "axis", 1) % max(values.ndim, 1) else 1
                for axis in range(values.ndim)
            ]
            scale, zero = (a.reshape(shape if a.size > 1 else ()) for a in (scale, zero_point))
            if source:
                limits = np.iinfo(zero.dtype)
                values = np.clip(np.rint(values / scale) + zero, limits.min, limits.max)
            real = (values.astype(np.float64) - zero) * (1 if unit_scale else scale)
            result = builder.constant(
                f"{name_of(source or stored)}_real", np.asarray(real, np.float32)
            )
            node.outputs[0].replace_all_uses_with(result, replace_graph_outputs=True)
        elif source:
            grid = Grid(zero_point.dtype.name, scale.item(), int(zero_point.item()))
            result = _with_implied_clamp(source, grid, builder)
            if node.outputs[0].is_graph_output():
                result = builder.op("Identity", [result], f"{result.name}_output")
                take_over(node.outputs[0], result)
            else:
                node.outputs[0].replace_all_uses_with(result)
            tensors.setdefault(result, grid)
    model.graph.sort()
    passes.RemoveUnusedNodesPass()(model)
    return tensors


def _with_implied_clamp(source: ir.Value, grid: Grid, builder: Builder) -> ir.Value:
    """Quantizers drop a Relu or Clip where a grid that starts at 0 does the same."""
    limits = np.iinfo(grid.dtype)
    if grid.zero_point != limits.min or not is_op(
        source.producer(), "Conv", "ConvTranspose", "Gemm", "MatMul", "Add"
    ):
        return source
    ends = (0, (limits.max - limits.min) * grid.scale)
    bounds = [builder.constant(f"{source.name}_bound", np.array(end, np.float32)) for end in ends]
    return builder.op("Clip", [source, *bounds], f"{source.name}_clamped")


def _known(value: ir.Value | None) -> Array | None:
    node = value.producer() if value else None
    if node is None or not is_op(node, "Cast", "Identity"):
        return constant(value)
    array = _known(node.inputs[0])
    if array is None or node.op_type == "Identity":
        return array
    return array.astype(ir.DataType(attribute(node, "to")).numpy())
