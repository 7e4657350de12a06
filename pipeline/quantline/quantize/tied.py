"""Lets an embedding table use the integers of the output layer that has the same weight."""

from collections.abc import Mapping

import numpy as np

from quantline.graph.layers import Layer
from quantline.quantize.weights import RoundedWeight
from quantline.signature import Array
from quantline.targets.schema import Target

# The layer's rounding suits its own input. A table's own reaches about 42 dB.
_LEAST_TABLE_DB = 30.0
_ROWS_AT_ONCE = 1024


def has_table(layer: Layer, layers: Mapping[str, Layer]) -> bool:
    """Tell whether an embedding table holds the layer's rows."""
    tables = (one.weight for one in layers.values() if one.node.op_type == "Gather")
    shape, first = (layer.channels, layer.input_channels), layer.rows(slice(_ROWS_AT_ONCE))
    return any(t.shape == shape and np.array_equal(t[:_ROWS_AT_ONCE], first) for t in tables)


def could_be_narrow(layers: Mapping[str, Layer], target: Target) -> list[str]:
    """Name the layers that 4 bits make smaller. One that lends a table its 8 bits would grow."""
    products = [layer for layer in layers.values() if layer.regular and not layer.is_convolution]
    lends = target.runs_in_onnxruntime
    return [layer.name for layer in products if not (lends and has_table(layer, layers))]


def tied_tables(
    layers: Mapping[str, Layer], weights: Mapping[str, RoundedWeight]
) -> dict[str, RoundedWeight]:
    """Return another weight for each table that a layer's integers stand for well enough."""
    rounded = [(layers[name], w) for name, w in weights.items() if w.rows.dtype == np.int8]
    products = [(layer, w) for layer, w in rounded if layer.node.op_type in ("Gemm", "MatMul")]
    return {
        table.name: tied
        for table, own in rounded
        if table.node.op_type == "Gather"
        for layer, weight in products
        if weight.rows.shape == own.rows.shape and weight.scale.ndim < 2
        if (tied := _tied(table.weight, layer.rows(), weight))
    }


def _tied(table: Array, rows: Array, weight: RoundedWeight) -> RoundedWeight | None:
    """The layer may have taken in a factor for each input channel, which the lookup undoes."""
    step = -(-len(table) // _ROWS_AT_ONCE)
    wanted, found = (array[::step].astype(np.float64) for array in (table, rows))
    power = np.square(found).sum(axis=0)
    factors = np.divide((wanted * found).sum(axis=0), power, np.ones_like(power), where=power > 0)
    columns = None if np.allclose(factors, 1, rtol=1e-4) else factors.astype(np.float32)
    tied = RoundedWeight(weight.rows, weight.scale, None, columns=columns)
    for start in range(0, len(table), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        noise = np.square(tied.real_rows(part) - table[part]).sum()
        if not noise * 10 ** (_LEAST_TABLE_DB / 10) <= np.square(table[part]).sum():
            return None
    return tied
