"""A layer's weight and bias, in the forms that TFLite's kernels take."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantline.export.tflite.builder import Builder
from quantline.export.tflite.subgraph import Tensor
from quantline.export.tflite.translation import BOTH_WIDTHS, ONLY_FLOAT, Unwritable
from quantline.graph.editing import attribute, made_by
from quantline.graph.qdq import grid_before, real_constant
from quantline.quantize.grid import MIN_SCALE
from quantline.quantize.weights import LIMIT
from quantline.signature import Array


@dataclass(frozen=True)
class Weight:
    """Output channels come first. With a `scale`, the values are int8 around zero."""

    values: Array
    scale: Array | None = None  # one for all channels, or one for each

    @classmethod
    def rounded(cls, real: Array) -> "Weight":
        scale = np.float32(max(float(np.abs(real).max()) / LIMIT, MIN_SCALE))
        return cls(np.rint(real / scale).astype(np.int8), np.array([scale]))

    @property
    def types(self) -> tuple[str, ...]:
        """The types of activations that a kernel with this weight can take."""
        return ONLY_FLOAT if self.scale is None else BOTH_WIDTHS

    def rearranged(self, change: Callable[[Array], Array]) -> "Weight":
        return replace(self, values=change(self.values))

    def stored(self, builder: Builder, is_integer: bool, axis: int = 0) -> Tensor:
        """Add the weight with its output channels at `axis`. It stays 8-bit for a float kernel."""
        values = np.moveaxis(self.values, 0, axis)
        if self.scale is None:
            return builder.constant(values)
        tensor = builder.weight(values, self.scale, axis % values.ndim)
        return tensor if is_integer else builder.add("DEQUANTIZE", [tensor], None, "float32")

    def bias(self, builder: Builder, real: Array | None, source: Tensor) -> Tensor:
        """Add the bias, at the scale of the products with `source` if that is quantized."""
        real = np.zeros(len(self.values), np.float32) if real is None else real
        if self.scale is None or source.grid is None:
            return builder.constant(real.astype(np.float32))
        # With int32, LiteRT's 16-bit convolution gives wrong results.
        dtype, limit = ("int64", 2**39 - 1) if source.dtype == "int16" else ("int32", 2**31 - 1)
        scale = np.float32(source.grid.scale) * self.scale
        steps = np.clip(np.rint(real.astype(np.float64) / scale), -limit, limit)
        return builder.weight(steps.astype(dtype), scale, 0)


def weight_of(value: ir.Value | None, axis: int) -> Weight | None:
    """Read a constant whose output channels lie along `axis`. Return None for an activation."""
    if (node := made_by(value, "Transpose")) and (grid := grid_before(node.inputs[0])):
        if grid.values is None:
            return None
        order = list(attribute(node, "perm", range(grid.values.ndim)[::-1]))
        if order == [1, 0]:  # as PyTorch exports a trained Linear layer
            return weight_of(node.inputs[0], 1 - axis)
    grid = grid_before(value)
    if grid and grid.values is not None and grid.scale is not None and grid.scale.ndim < 2:
        is_along = not grid.is_per_axis or grid.axis % grid.values.ndim == axis
        if is_along and grid.dtype == "int8" and not grid.zero_point.any():
            scale = grid.scale.astype(np.float32).reshape(-1)
            return Weight(np.moveaxis(grid.values, axis, 0), scale)
    real = real_constant(value)
    if real is not None and real.dtype != np.float32:
        raise Unwritable(f"its weight is {real.dtype.name}")
    return None if real is None else Weight(np.moveaxis(real, axis, 0))
