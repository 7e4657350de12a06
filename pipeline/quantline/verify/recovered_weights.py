"""Recovers the weights of another tool's model, under the float model's layer names."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import constant, is_op, name_of, operand
from quantline.graph.layers import ALL_ROWS, Layer, find_layers
from quantline.graph.qdq import grid_of, is_dequantizer, known, real_values
from quantline.signature import Array

_ALIKE = 0.8  # the least correlation of a weight with its rounded form
_PROBED_ROWS = 8


@dataclass(frozen=True)
class RecoveredWeight:
    """One layer's weight in the quantized model. It is decoded on demand, to spare memory."""

    layer: Layer
    stored: ir.Value  # the integers, or else the operand that is computed from them
    node: ir.Node | None  # the layer itself, if it has kept its form

    @property
    def integers(self) -> ir.Value:
        value = self.stored
        while (node := value.producer()) and node.inputs and (source := node.inputs[0]):
            value = source
        return value

    def real_rows(self, which: slice = ALL_ROWS) -> Array:
        return self._decoded()[which]

    def _decoded(self) -> Array:
        """Decode the weight. Without `node`, fit a·q + b to each row, undoing any folding."""
        own = self.layer.rows()
        rows = _as_rows(self.layer, _real(self.stored), own)
        assert rows is not None
        if self.node is not None:
            return rows.astype(np.float32)
        centred, mean = rows - rows.mean(axis=1, keepdims=True), own.mean(axis=1, keepdims=True)
        power = np.square(centred).sum(axis=1, keepdims=True)
        slope = (centred * own).sum(axis=1, keepdims=True) / np.where(power > 0, power, 1)
        return np.asarray(slope * centred + mean, np.float32)

    def real_bias(self) -> Array | None:
        layer = self.layer
        if self.node is None or not layer.bias_slot or layer.bias is None:
            return None
        adds = self.node.outputs[0].consumers()[:1] if is_op(self.node, "MatMul") else [self.node]
        bias = _real(operand(adds[0], layer.bias_slot[1])) if adds else None
        return bias.ravel() if bias is not None and bias.size == layer.bias.size else None


def recover_weights(float_model: ir.Model, quantized: ir.Model) -> dict[str, RecoveredWeight]:
    """Find each layer's integer weight: by the layer's name, or else by correlation."""
    nodes = {name_of(node): node for node in quantized.graph}
    by_size: dict[int, list[ir.Value]] = defaultdict(list)
    for value in quantized.graph.initializers.values():
        if value.const_value is not None and value.const_value.dtype.is_integer():
            by_size[value.const_value.size].append(value)
    found = {}
    for name, layer in find_layers(float_model).items():
        node, probe = nodes.get(name), _probe(layer)
        read = operand(node, layer.weight_index) if node else None
        if node and read is not None and node.op_type == layer.node.op_type and _is_rounded(read):
            rows = _as_rows(layer, _real(read), probe)
            if rows is not None and _has_same_size(rows[: len(probe)], probe):
                found[name] = RecoveredWeight(layer, read, node)
                continue
        likeness = {
            v: _likeness(_as_rows(layer, constant(v), probe), probe)
            for v in by_size[layer.weight.size]
        }
        best = max(likeness, key=likeness.__getitem__, default=None)
        if best is not None and likeness[best] > _ALIKE:
            found[name] = RecoveredWeight(layer, best, None)
    return found


def _probe(layer: Layer) -> Array:
    return layer.rows()[:_PROBED_ROWS].astype(np.float32)


def _is_rounded(value: ir.Value) -> bool:
    node = value.producer()
    return is_dequantizer(node) or is_op(node, "Mul")


def _real(value: ir.Value | None) -> Array | None:
    """Evaluate a constant behind DequantizeLinear, Cast and Mul."""
    node = value.producer() if value else None
    if node is not None and is_dequantizer(node):
        return real_values(grid_of(node), np.float32)
    if node is not None and is_op(node, "Mul"):
        first, second = map(known, node.inputs)
        return None if first is None or second is None else first * second
    return known(value)


def _as_rows(layer: Layer, weight: Array | None, own: Array) -> Array | None:
    """Lay a weight out like the float one's rows, `own`. A matrix may have been transposed."""
    if weight is None:
        return None
    forms = [
        w for w in (weight, weight.T)[: 1 + (weight.ndim == 2)] if w.shape == layer.weight.shape
    ]
    rows = [form.transpose(layer.order).reshape(form.shape[layer.axis], -1) for form in forms]
    return max(rows, key=lambda candidate: _likeness(candidate, own[:_PROBED_ROWS]), default=None)


def _likeness(rows: Array | None, probe: Array) -> float:
    if rows is None:
        return 0
    first, second = (
        a - a.mean(axis=1, keepdims=True) for a in (rows[: len(probe)].astype(np.float32), probe)
    )
    norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return float(np.mean(np.abs((first * second).sum(axis=1)) / np.where(norms > 0, norms, 1)))


def _has_same_size(rows: Array, probe: Array) -> bool:
    """Tell whether rows that are alike also have one scale, so that nothing was folded in."""
    error = np.linalg.norm(rows - probe) / (np.linalg.norm(probe) or 1)
    unexplained = np.sqrt(max(1 - _likeness(rows, probe) ** 2, 0))
    return bool(error < 0.02 + 2 * unexplained)
