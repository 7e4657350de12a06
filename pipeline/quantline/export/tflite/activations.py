"""Functions of one value, and Softmax."""

import math

import numpy as np
import onnx_ir as ir

from quantline.export.tflite.builder import Builder
from quantline.export.tflite.elementwise import combine
from quantline.export.tflite.grids import holding, in_type, times
from quantline.export.tflite.layout import View, with_axis_last
from quantline.export.tflite.translation import (
    BOTH_WIDTHS,
    ONLY_8_BITS,
    ONLY_FLOAT,
    Translation,
    Unwritable,
    grid_after,
)
from quantline.graph.editing import attribute, sole_consumer
from quantline.graph.qdq import real_constant
from quantline.graph.saturation import clamp_bounds
from quantline.quantize.grid import clamps_like, quantize, real_range
from quantline.quantize.plan import TensorPlan
from quantline.signature import Array

# Each with its operator, and the integer types that this has kernels for.
FUNCTIONS: dict[str, tuple[str, tuple[str, ...]]] = {
    "Abs": ("ABS", BOTH_WIDTHS),
    "Ceil": ("CEIL", ONLY_FLOAT),
    "Cos": ("COS", ONLY_FLOAT),
    "Elu": ("ELU", ONLY_8_BITS),
    "Exp": ("EXP", BOTH_WIDTHS),
    "Floor": ("FLOOR", ONLY_FLOAT),
    "Gelu": ("GELU", BOTH_WIDTHS),
    "LeakyRelu": ("LEAKY_RELU", BOTH_WIDTHS),
    "Log": ("LOG", BOTH_WIDTHS),
    "Round": ("ROUND", ONLY_FLOAT),
    "Sigmoid": ("LOGISTIC", BOTH_WIDTHS),
    "Sign": ("SIGN", ONLY_FLOAT),
    "Sin": ("SIN", ONLY_FLOAT),
    "Sqrt": ("SQRT", BOTH_WIDTHS),
    "Tanh": ("TANH", BOTH_WIDTHS),
}
_UNIT = {
    "int8": TensorPlan(dtype="int8", scale=2**-8, zero_point=-128),
    "int16": TensorPlan(dtype="int16", scale=2**-15, zero_point=0),
}
_FIXED = {
    "LOGISTIC": _UNIT,
    "SOFTMAX": _UNIT,
    "TANH": _UNIT | {"int8": TensorPlan(dtype="int8", scale=2**-7, zero_point=0)},
    "LOG_SOFTMAX": {"int8": TensorPlan(dtype="int8", scale=2**-4, zero_point=127)},
}
_CLAMPS = {(0.0, math.inf): "RELU", (0.0, 6.0): "RELU6", (-1.0, 1.0): "RELU_N1_TO_1"}


def function(t: Translation, node: ir.Node) -> View:
    code, types = FUNCTIONS[node.op_type]
    x, grid = t.first_operand(node, types)
    options: dict[str, object] = {}
    if code == "LEAKY_RELU":
        options["alpha"] = attribute(node, "alpha", 0.01)
    elif code == "GELU":
        options["approximate"] = attribute(node, "approximate") == "tanh"
    return _applied(t.builder, code, x, grid, **options)


def softmax(t: Translation, node: ir.Node) -> View:
    is_log = node.op_type == "LogSoftmax"
    x, grid = t.first_operand(node, ONLY_8_BITS if is_log else BOTH_WIDTHS)
    x = with_axis_last(t.builder, x, attribute(node, "axis", -1))
    if is_log:
        return _applied(t.builder, "LOG_SOFTMAX", x, grid)
    return _applied(t.builder, "SOFTMAX", x, grid, beta=1.0)


def _applied(
    builder: Builder, code: str, x: View, grid: TensorPlan | None, **options: object
) -> View:
    grid = _FIXED[code][grid.dtype] if grid and code in _FIXED else grid
    return x.of(builder.add(code, [x.tensor], None, grid, **options))


def clamp(t: Translation, node: ir.Node) -> View:
    builder, source, bounds = t.builder, node.inputs[0], clamp_bounds(node)
    if bounds is None or source is None:
        raise Unwritable("its bounds are not constants")
    x, grid = t.moved(source), grid_after(node.outputs[0])
    if own := x.tensor.grid:
        low, high = real_range(own)
        if grid is None and bounds[0] <= low and high <= bounds[1] < math.inf:
            return t.converted(x, None)  # it cuts nothing, and only keeps its reader in float
        grid = grid and in_type(grid, "int16" if grid.dtype == "int16" else "int8")
        x = x if grid is None and node.op_type == "Relu" else t.converted(x, grid)
    if x.tensor.grid and clamps_like(x.tensor.grid, *bounds):
        return x
    host = t.fusable.get(source) if sole_consumer(source) is node else None
    if (name := _CLAMPS.get(bounds)) and host:
        host.options["fusedActivationFunction"] = name
        return x
    if name:
        return x.of(builder.add(name, [x.tensor]))
    for code, bound in zip(("MAXIMUM", "MINIMUM"), bounds, strict=True):
        if math.isfinite(bound):
            x = combine(builder, code, [x, View.plain(builder.constant_like(bound, x.tensor))])
    return x


def prelu(t: Translation, node: ir.Node) -> View:
    slope = real_constant(node.inputs[1])
    if slope is None:
        raise Unwritable("its slope is not a constant")
    x, grid = t.first_operand(node, BOTH_WIDTHS)
    if slope.size == 1:
        return _applied(t.builder, "LEAKY_RELU", x, grid, alpha=slope.item())
    stored = _operand(t.builder, slope, "int8" if grid else "float32")
    return combine(t.builder, "PRELU", [x, stored], grid)


def hard_sigmoid(t: Translation, node: ir.Node) -> View:
    x, grid = t.first_operand(node, BOTH_WIDTHS)
    slope, offset = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
    if slope <= 0:
        raise Unwritable("its slope is not positive")
    return _hard_sigmoid(t.builder, x, slope, offset, grid)


def _hard_sigmoid(
    builder: Builder, x: View, slope: float, offset: float, grid: TensorPlan | None
) -> View:
    """Write min(1, slope · max(0, x + offset / slope)). Only the sum rounds."""
    shift, factor = (
        _operand(builder, np.array(value, np.float32), x.tensor.dtype)
        for value in (offset / slope, slope)
    )
    raised = combine(builder, "ADD", [x, shift], grid and times(grid, 1 / slope), "RELU")
    return combine(builder, "MUL", [raised, factor], grid, "RELU_N1_TO_1")


def hard_swish(t: Translation, node: ir.Node) -> View:
    x, grid = t.first_operand(node, BOTH_WIDTHS)
    if grid is None or (grid.dtype == "int8" and t.builder.for_npu):
        return _applied(t.builder, "HARD_SWISH", x, grid)
    # It has no 16-bit kernel, and XNNPACK has no 8-bit one.
    unit = _UNIT["int16"] if grid.dtype == "int16" else holding(np.ones(1), "int8")
    gate = _hard_sigmoid(t.builder, x, 1 / 6, 0.5, unit)
    return combine(t.builder, "MUL", [x, gate], grid)


def _operand(builder: Builder, values: Array, dtype: str) -> View:
    grid = None if dtype == "float32" else holding(values, dtype)
    return View.plain(builder.constant(quantize(values, grid) if grid else values, grid))
