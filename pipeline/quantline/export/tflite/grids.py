"""Moving between the 8-bit and 16-bit grids that TFLite's kernels take."""

from quantline.quantize.grid import real_range, retyped, tensor_plan
from quantline.quantize.plan import TensorPlan
from quantline.signature import Array
from quantline.targets.schema import Activations

_INT8 = Activations(dtype="int8", symmetric=False)
_INT16 = Activations(dtype="int16", symmetric=True)


def in_type(grid: TensorPlan, dtype: str) -> TensorPlan:
    """Return the grid in int8 or int16. Only the step from 16 to 8 bits loses any value."""
    if dtype == "int8":
        return grid if grid.dtype == "int8" else retyped(grid, _INT8)
    if grid.dtype in ("int8", "uint8"):  # |q − zero point| ≤ 255, and 255 · 128 < 2¹⁵
        return TensorPlan(dtype="int16", scale=grid.scale / 128, zero_point=0)
    is_centred = grid.dtype == "int16" and grid.zero_point == 0
    return grid if is_centred else tensor_plan(*real_range(grid), _INT16)


def holding(array: Array, dtype: str) -> TensorPlan:
    """Return the finest grid for a constant."""
    rules = _INT8 if dtype == "int8" else _INT16
    return tensor_plan(float(array.min()), float(array.max()), rules)


def times(grid: TensorPlan, factor: float) -> TensorPlan:
    return grid.but(scale=grid.scale * factor)
