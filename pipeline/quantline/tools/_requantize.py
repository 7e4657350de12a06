"""What the requantizers share: finding the biases, and moving them to their accumulators' scale."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantline.errors import QuantlineError, first_and_more
from quantline.graph.editing import Builder, attribute, is_op, name_of, operand
from quantline.graph.qdq import Grid, grid_before, is_dequantizer, real_values
from quantline.signature import Array

# Their results hold only values of their data inputs, so they keep a tensor's one scale.
MOVES_DATA = (
    *("DepthToSpace", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Slice"),
    *("SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
_SEPARATE_INITIALIZERS = 4  # the first IR version in which they need not be inputs


@dataclass(frozen=True)
class Bias:
    """A quantized bias: input `position` of `reader`, the layer or the Add behind a MatMul."""

    layer: ir.Node
    reader: ir.Node
    position: int
    grid: Grid
    real: Array


class _Unfit(Exception):
    """Why a bias cannot take its accumulator's scale."""


def label(node: ir.Node) -> str:
    return node.name or name_of(node.outputs[0])


def prepare(model: ir.Model) -> Builder:
    if not any(map(is_dequantizer, model.graph.all_nodes())):
        raise QuantlineError(
            "The model has no DequantizeLinear, so it is float or not in Q/DQ form. "
            "Give a Q/DQ model, such as `quantline quantize` writes."
        )
    model.ir_version = max(model.ir_version, _SEPARATE_INITIALIZERS)
    return Builder(model)


def constant_for(node: ir.Node, builder: Builder, name: str, array: Array) -> ir.Value:
    """Add an initializer to the node's own graph, which may be a branch or a loop's body."""
    builder.graph = node.graph or builder.graph
    return builder.constant(name, array)


def set_input(node: ir.Node, position: int, value: ir.Value) -> None:
    """Replace a node's input, and remove what only the old one needed."""
    old = operand(node, position)
    if position >= len(node.inputs):
        node.resize_inputs(position + 1)
    node.replace_input_with(position, value)
    _remove_if_unused(old)


def _remove_if_unused(value: ir.Value | None) -> None:
    if value is None or value.uses() or value.is_graph_output() or value.graph is None:
        return
    graph, node = value.graph, value.producer()
    if value.is_initializer():
        if value.is_graph_input():
            graph.inputs.remove(value)
        del graph.initializers[name_of(value)]
    elif node is not None and len(node.outputs) == 1:
        sources = list(node.inputs)
        graph.remove(node, safe=True)
        for source in dict.fromkeys(sources):
            _remove_if_unused(source)


def signed_weights(model: ir.Model) -> list[tuple[ir.Node, Grid]]:
    """Return each layer that has a constant int8 weight, with that weight."""
    return [
        (node, grid)
        for node in model.graph.all_nodes()
        if is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul")
        and (grid := _grid_behind(node.inputs[1])[0])
        and grid.values is not None
        and grid.values.dtype == np.int8
    ]


def weights_to_uint8(model: ir.Model, builder: Builder) -> list[str]:
    """Add 128 to the int8 weights and the zero points, which changes no real value.

    On x86 without VNNI, uint8 × int8 kernels clip each sum of two products to 16 bits, and
    uint8 × uint8 kernels do not.
    """
    grids = {grid.node: grid for _, grid in signed_weights(model)}
    for node, grid in grids.items():
        name = name_of(node.inputs[0])
        zero_point = grid.zero_point
        if operand(node, 2) is None:
            zero_point = np.zeros(np.shape(grid.scale if grid.scale is not None else 0), np.int8)
        for position, suffix, array in ((0, "", grid.values), (2, "_zero_point", zero_point)):
            shifted = np.asarray(np.asarray(array, np.int16) + 128, np.uint8)
            set_input(node, position, constant_for(node, builder, f"{name}_uint8{suffix}", shifted))
    return [f"{len(grids)} int8 weight(s) are uint8, with the same real values."] * bool(grids)


def find_biases(model: ir.Model) -> list[Bias]:
    """Return the biases that are quantized constants, once for each layer that reads them."""
    biases = []
    for reader in model.graph.all_nodes():
        for layer, position in _bias_places(reader):
            grid = grid_before(operand(reader, position))
            if grid and (real := real_values(grid)) is not None:
                biases.append(Bias(layer, reader, position, grid, real))
    return biases


def _bias_places(node: ir.Node) -> Iterator[tuple[ir.Node, int]]:
    if is_op(node, "Conv", "ConvTranspose", "Gemm"):
        yield node, 2
    elif is_op(node, "Add"):
        # With a pair in between, the sums are already rounded, and the Add is one like any other.
        for position, value in enumerate(node.inputs):
            if value and (maker := value.producer()) and is_op(maker, "MatMul"):
                yield maker, 1 - position


def biases_to_int32(biases: Sequence[Bias], builder: Builder) -> tuple[list[str], list[str]]:
    """Store the biases as int32, and return the changes and the warnings.

    An integer kernel adds the bias's integers to its sums and never reads the bias's scale, so
    that must be input scale × weight scale. Each layer gets its own copy.
    """
    moved, unfit = [], dict[str, list[str]]()
    for bias in biases:
        try:
            moved.append(_to_int32(bias, builder))
        except _Unfit as reason:
            unfit.setdefault(str(reason), []).append(label(bias.layer))
    kept = f"moved by at most {max(moved):.3g}" if any(moved) else "are unchanged"
    change = f"{len(moved)} bias(es) are int32 at input × weight scale; their real values {kept}."
    notes = [
        f"Left the bias of {first_and_more(names)} as it was: {why}."
        for why, names in unfit.items()
    ]
    return [change] * bool(moved), notes


def _to_int32(bias: Bias, builder: Builder) -> float:
    """Requantize one bias, and return the largest change of a real value."""
    scale, domain = _accumulator_scale(bias.layer)
    with np.errstate(all="ignore"):
        steps = np.asarray(np.rint(bias.real / scale.astype(np.float64)))
    if not (np.abs(steps) <= np.iinfo(np.int32).max).all():
        raise _Unfit("int32 cannot hold it at input scale × weight scale")
    reader, name = bias.reader, f"{label(bias.layer)}_bias"
    arrays = {
        "int32": steps.astype(np.int32),
        "scale": scale,
        "zero_point": np.zeros(scale.shape, np.int32),
    }
    inputs = [constant_for(reader, builder, f"{name}_{k}", array) for k, array in arrays.items()]
    attributes = {"axis": steps.ndim - 1} if scale.ndim else {}
    node = builder.node("DequantizeLinear", inputs, name, **attributes)
    node.domain = domain
    reader.prepend(node)
    set_input(reader, bias.position, node.outputs[0])
    return float(np.abs(steps * scale - bias.real).max(initial=0))


def _accumulator_scale(layer: ir.Node) -> tuple[Array, str]:
    """Return input × weight scale, per tensor or channel, and a domain whose DQ takes it."""
    (data, _), (weight, axis) = _grid_behind(layer.inputs[0]), _grid_behind(layer.inputs[1])
    if data is None or weight is None or data.scale is None or weight.scale is None:
        raise _Unfit("the layer's input or weight has no constant scale")
    if data.is_per_axis or (weight.is_per_axis and not _is_output_axis(layer, weight, axis)):
        raise _Unfit("the scales differ within one output channel")
    scale = data.scale.reshape(()) * weight.scale.reshape(-1 if weight.is_per_axis else ())
    if weight.is_per_axis and layer.op_type == "ConvTranspose":
        scale = np.tile(scale, attribute(layer, "group", 1))  # axis 1 spans one group
    return np.asarray(scale), weight.node.domain


def _grid_behind(value: ir.Value | None) -> tuple[Grid | None, int | None]:
    """Return a value's grid, past data movement, and the value's axis of scales if known."""
    if grid := grid_before(value):
        return grid, grid.axis
    node = value.producer() if value else None
    if node is None or not is_op(node, *MOVES_DATA, "Relu"):
        return None, None
    grid, axis = _grid_behind(node.inputs[0])
    if node.op_type == "Transpose" and grid and grid.values is not None and axis is not None:
        rank = grid.values.ndim
        return grid, list(attribute(node, "perm", range(rank)[::-1])).index(axis % rank)
    return grid, axis if node.op_type == "Identity" else None


def _is_output_axis(layer: ir.Node, weight: Grid, axis: int | None) -> bool:
    if axis is None or weight.values is None or attribute(weight.node, "block_size", 0):
        return False
    rank = weight.values.ndim
    if layer.op_type == "MatMul":
        return rank > 1 and axis % rank == rank - 1
    is_first = layer.op_type == "Conv" or attribute(layer, "transB", 0)
    return axis % rank == (0 if is_first else 1)
