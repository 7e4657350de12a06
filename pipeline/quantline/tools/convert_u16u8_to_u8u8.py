"""Convert uint16 activations to uint8, keeping the biases' real values."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantline.errors import QuantlineError, first_and_more
from quantline.graph.editing import Builder, is_op, name_of
from quantline.graph.qdq import Grid, grid_of, is_dequantizer, is_quantizer, real_values, spread
from quantline.graph.standardize import opset_of
from quantline.signature import Array, Shapes
from quantline.tools._command import command_for, run_command
from quantline.tools._converter import Change, Converted, PathLike, convert_file
from quantline.tools._requantize import (
    MOVES_DATA,
    biases_to_int32,
    constant_for,
    find_biases,
    label,
    prepare,
    set_input,
    weights_to_uint8,
)

_RATIO = 257  # 65535 / 255
_PER_AXIS_OPSET = 13
_REMEDY = "Quantize the float model again, with 8-bit activations."


def convert_u16u8_to_u8u8(
    input: PathLike,
    output: PathLike,
    *,
    save_as_external_data: bool = False,
    shapes: Shapes | None = None,
) -> Converted:
    """Narrow every uint16 tensor: scale × 257, zero point / 257. Biases keep their real values."""
    return convert_file(input, output, _narrow, save_as_external_data, shapes)


def _narrow(model: ir.Model) -> Change:
    builder, biases = prepare(model), find_biases(model)
    grids = [grid_of(n) for n in model.graph.all_nodes() if is_quantizer(n) or is_dequantizer(n)]
    tensors = _wide_tensors(model, grids)
    wide = [grid for grid in grids if grid.dtype == "uint16" or grid.node.inputs[0] in tensors]
    if not wide:
        raise QuantlineError(
            f"The model has no uint16 tensor, only {', '.join(sorted({g.dtype for g in grids}))}. "
            "Give a model with uint16 activations."
        )
    stored = [g for g in wide if is_dequantizer(g.node) and g.node.inputs[0] not in tensors]
    for grid in stored:
        _narrow_constant(grid, builder)
    _narrow_parameters(wide, builder)
    for value in tensors:
        value.dtype = ir.DataType.UINT8
    pairs = sum(is_quantizer(grid.node) for grid in wide)
    changes = [f"{pairs} Q/DQ pair(s) and {len(stored)} constant(s) went from uint16 to uint8."]
    changes += _to_standard_domain(model, grids) + weights_to_uint8(model, builder)
    bias_changes, notes = biases_to_int32(biases, builder)

    inputs = [name_of(value) for value in model.graph.inputs if value in tensors]
    outputs = [name_of(value) for value in model.graph.outputs if value in tensors]
    notes += [f"{name} is now uint8, with a new scale and zero point." for name in inputs + outputs]
    if signed := [label(g.node) for g in grids if g.dtype == "int16" and g.node.graph is not None]:
        notes.append(f"Left int16 as it was, in {first_and_more(signed)}.")
    return Change(
        model,
        changes + bias_changes,
        notes,
        to_input=lambda name, array: _narrowed(array) if name in inputs else array,
        from_output=lambda name, array: (
            array.astype(np.uint16) * _RATIO if name in outputs else array
        ),
    )


def _narrowed(integers: Array) -> Array:
    return np.asarray(np.rint(integers / _RATIO), np.uint8)


def _wide_tensors(model: ir.Model, grids: Sequence[Grid]) -> set[ir.Value]:
    """Find the uint16 activations: from an input or a QuantizeLinear, through data movement."""
    pending = [g.node.outputs[0] for g in grids if is_quantizer(g.node) and g.dtype == "uint16"]
    for grid in grids:
        if is_dequantizer(grid.node) and grid.values is None:
            pending += [v for v in _origins(grid.node.inputs[0]) if _is_wide_input(v, model)]
    tensors: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        if value in tensors:
            continue
        tensors.add(value)
        if value.is_graph_output() and value.graph is not model.graph:
            raise QuantlineError(f"{value.name} leaves a subgraph as uint16. {_REMEDY}")
        for reader in value.consumers():
            if is_op(reader, "Concat", *MOVES_DATA):
                pending += reader.outputs if reader.op_type == "Split" else reader.outputs[:1]
            elif not is_dequantizer(reader) and not is_op(reader, "Shape", "Size"):
                raise QuantlineError(
                    f"{label(reader)} ({reader.op_type}) computes on the uint16 integers of "
                    f"{value.name}, so 8 bits would change its result. {_REMEDY}"
                )
    for value in tensors:
        if not tensors.issuperset(_origins(value)):
            raise QuantlineError(f"{value.name} joins uint16 integers of no known scale. {_REMEDY}")
    return tensors


def _origins(value: ir.Value | None) -> list[ir.Value]:
    """Return the tensors whose elements were moved into this one."""
    node = value.producer() if value else None
    if node is None or not is_op(node, "Concat", *MOVES_DATA):
        return [value] if value else []
    data = node.inputs if node.op_type == "Concat" else node.inputs[:1]
    return [origin for source in data for origin in _origins(source)]


def _is_wide_input(value: ir.Value, model: ir.Model) -> bool:
    is_fed = value in model.graph.inputs and not value.is_initializer()
    return is_fed and value.dtype == ir.DataType.UINT16


def _parameters(grid: Grid) -> tuple[Array, Array]:
    if grid.scale is None:
        raise QuantlineError(f"The scale of {label(grid.node)} is not a constant. {_REMEDY}")
    scale = np.asarray(grid.scale * _RATIO, grid.scale.dtype)
    zero_point = grid.zero_point.reshape(scale.shape if grid.zero_point.size > 1 else ())
    return scale, _narrowed(np.broadcast_to(zero_point, scale.shape))


def _narrow_constant(grid: Grid, builder: Builder) -> None:
    (scale, zero_point), real, node = _parameters(grid), real_values(grid), grid.node
    if real is None:
        raise QuantlineError(
            f"The uint16 input of {label(node)} is neither a constant nor the result of a "
            f"QuantizeLinear. {_REMEDY}"
        )
    steps = np.rint(real / spread(scale, grid, real.shape)) + spread(zero_point, grid, real.shape)
    integers = np.asarray(np.clip(steps, 0, 255), np.uint8)
    set_input(node, 0, constant_for(node, builder, f"{name_of(node.inputs[0])}_uint8", integers))


def _narrow_parameters(grids: Sequence[Grid], builder: Builder) -> None:
    """Write 8-bit scales and zero points as new constants, as others may read the old ones."""
    made: dict[object, list[ir.Value]] = {}
    for grid in grids:
        node, (scale, zero_point) = grid.node, _parameters(grid)
        key = (node.graph, *node.inputs[1:])
        if key not in made:
            name = name_of(node.inputs[0])
            made[key] = [
                constant_for(node, builder, f"{name}_uint8_scale", scale),
                constant_for(node, builder, f"{name}_uint8_zero_point", zero_point),
            ]
        for position, value in enumerate(made[key], 1):
            set_input(node, position, value)
        if is_quantizer(node):
            node.attributes.pop("output_dtype", None)


def _to_standard_domain(model: ir.Model, grids: Sequence[Grid]) -> list[str]:
    """Move Q/DQ nodes out of com.microsoft, which only 16 bits needed."""
    moved = [
        grid.node
        for grid in grids
        if grid.node.domain == "com.microsoft"
        and grid.dtype in ("uint16", "uint8", "int8", "int32")
        and grid.scale is not None
        and grid.scale.dtype == np.float32
        and not (is_quantizer(grid.node) and grid.dtype == "int32")
    ]
    if not moved or opset_of(model) < _PER_AXIS_OPSET:
        return []
    for node in moved:
        node.domain = ""
    passes.RemoveUnusedOpsetsPass()(model)
    return [f"{len(moved)} Q/DQ node(s) went from com.microsoft to the standard domain."]


command = command_for(convert_u16u8_to_u8u8, __doc__)

if __name__ == "__main__":
    run_command(command)
