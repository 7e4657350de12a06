"""Reading the Q/DQ nodes of a finished model, whoever wrote it."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from quantline.graph.editing import attribute, is_op, operand
from quantline.signature import Array


@dataclass(frozen=True)
class Grid:
    """The parameters of one QuantizeLinear or DequantizeLinear. An unknown scale is None."""

    node: ir.Node
    dtype: str
    scale: Array | None
    zero_point: Array
    values: Array | None  # the integers, if they are constant

    @property
    def is_per_axis(self) -> bool:
        return self.scale is not None and self.scale.size > 1

    @property
    def axis(self) -> int:
        return int(attribute(self.node, "axis", 1))

    def same_as(self, other: "Grid") -> bool:
        if self.scale is None or other.scale is None or self.scale.size != other.scale.size:
            return False
        same_scale = np.allclose(self.scale.ravel(), other.scale.ravel(), rtol=1e-6, atol=0)
        same_zero = bool(np.all(self.zero_point == other.zero_point))
        return same_scale and same_zero and self.dtype == other.dtype


def known(value: ir.Value | None) -> Array | None:
    """Return the content of an initializer or a Constant, perhaps behind Identity or Cast."""
    if value is None:
        return None
    node = value.producer()
    if node is None or not is_op(node, "Cast", "Identity"):
        tensor = ir.convenience.get_const_tensor(value)
        return None if tensor is None else tensor.numpy()
    array = known(node.inputs[0])
    if array is None or node.op_type == "Identity":
        return array
    return array.astype(ir.DataType(attribute(node, "to")).numpy())


def is_quantizer(node: ir.Node | None) -> bool:
    """Match QuantizeLinear in any domain, as onnxruntime's own had 16-bit types first."""
    return node is not None and node.op_type == "QuantizeLinear"


def is_dequantizer(node: ir.Node | None) -> bool:
    return node is not None and node.op_type == "DequantizeLinear"


def grid_of(node: ir.Node) -> Grid:
    scale, zero_point, source = known(operand(node, 1)), known(operand(node, 2)), node.inputs[0]
    values = known(source)
    maker = source.producer() if source else None
    if is_dequantizer(node) and maker and is_quantizer(maker):
        made = grid_of(maker)
        dtype, values = made.dtype, made.values
    elif is_dequantizer(node):
        declared = source.dtype.numpy().name if source and source.dtype else "uint8"
        dtype = declared if values is None else values.dtype.name
    else:
        dtype = ir.DataType(attribute(node, "output_dtype") or ir.DataType.UINT8).numpy().name
    if zero_point is None or not zero_point.size:
        zero_point = np.zeros((), np.int64)
    else:
        dtype, zero_point = zero_point.dtype.name, zero_point.astype(np.int64)
    if is_quantizer(node) and values is not None:
        values = _quantized(values, scale, zero_point, dtype, attribute(node, "axis", 1))
    return Grid(node, dtype, scale, zero_point, values)


def grid_before(value: ir.Value | None) -> Grid | None:
    """Return the grid of the DequantizeLinear that makes the value."""
    node = value.producer() if value else None
    return grid_of(node) if node and is_dequantizer(node) else None


def grid_after(value: ir.Value, through: tuple[str, ...] = ()) -> Grid | None:
    """Return the grid of the quantizers that alone read the value, perhaps behind `through`."""
    readers = value.consumers()
    if len(readers) == 1 and is_op(readers[0], *through):
        return grid_after(readers[0].outputs[0])
    return grid_of(readers[0]) if readers and all(map(is_quantizer, readers)) else None


def along(parameter: Array, axis: int, rank: int) -> Array:
    """Reshape a scale or zero point to broadcast over its tensor."""
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter.reshape([-1 if a == axis % rank else 1 for a in range(rank)])


def spread(parameter: Array, grid: Grid, shape: tuple[int, ...]) -> Array:
    """Reshape as `along` does, for a grid that may also be blockwise."""
    block = attribute(grid.node, "block_size", 0)
    if block and parameter.size > 1:
        return np.asarray(parameter.take(np.arange(shape[grid.axis]) // block, grid.axis))
    return along(parameter, grid.axis, len(shape))


def real_values(grid: Grid, dtype: DTypeLike = np.float64) -> Array | None:
    """Dequantize the grid's constant integers."""
    if grid.values is None or grid.scale is None:
        return None
    values = grid.values.astype(dtype)
    zero_point = spread(grid.zero_point.astype(dtype), grid, values.shape)
    scale = spread(grid.scale.astype(dtype), grid, values.shape)
    return np.asarray((values - zero_point) * scale)


def real_constant(value: ir.Value | None) -> Array | None:
    """Return a constant's values, dequantized to float32 if it is stored as integers."""
    grid = grid_before(value)
    return real_values(grid, np.float32) if grid else known(value)


def _quantized(
    real: Array, scale: Array | None, zero_point: Array, dtype: str, axis: int
) -> Array | None:
    if scale is None or scale.ndim > 1 or dtype not in ("int8", "uint8", "int16", "uint16"):
        return None
    limits = np.iinfo(dtype)
    with np.errstate(all="ignore"):
        steps = np.rint(real / along(scale, axis, real.ndim)) + along(zero_point, axis, real.ndim)
        return np.asarray(np.clip(steps, limits.min, limits.max), dtype)
