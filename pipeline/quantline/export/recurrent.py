"""Writes recurrent layers with 8-bit weights, and a GRU or an RNN with integer products."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import Builder, attribute, constant, name_of, operand, take_over
from quantline.graph.recurrent import BIAS, INITIAL_STATE, WEIGHTS, Recurrent
from quantline.prepare.passes.formula import Formula
from quantline.quantize.weights import RoundedWeight
from quantline.signature import Array

_FLOAT = ir.DataType.FLOAT


def store_weights(
    layer: Recurrent, rounded: Sequence[RoundedWeight], builder: Builder, for_openvino: bool = False
) -> str:
    """Dequantize by Cast and Mul, which fold on loading. Return the name of the stored R."""
    for position, exact, weight in zip(WEIGHTS, layer.weights, rounded, strict=True):
        name = f"{layer.name}_weight_{position}"
        stored = builder.constant(f"{name}_quantized", weight.rows.reshape(exact.shape))
        scale = builder.constant(f"{name}_scale", _row_scales(weight, exact)[..., None])
        integers = stored
        if for_openvino:  # it folds no Cast from 8 bits to float, yet needs constant weights here
            integers = builder.op("Cast", [stored], f"{name}_wide", to=ir.DataType.INT32)
        real = builder.op("Cast", [integers], f"{name}_float", to=_FLOAT)
        layer.node.replace_input_with(position, builder.op("Mul", [real, scale], name))
    return name_of(stored)


def _row_scales(weight: RoundedWeight, exact: Array) -> Array:
    return np.broadcast_to(weight.scale, len(weight.rows)).reshape(exact.shape[:2])


class ScanWriter:
    """Spells a GRU or an RNN out: one product for all steps' inputs, then a Scan over the steps."""

    def __init__(
        self, layer: Recurrent, rounded: Sequence[RoundedWeight], builder: Builder
    ) -> None:
        self._layer, self._node, self._builder = layer, layer.node, builder
        self._opset, self._hidden = builder.graph.opset_imports[""], layer.weights[1].shape[2]
        self._matrices = [
            (weight.rows.reshape(exact.shape), _row_scales(weight, exact))
            for weight, exact in zip(rounded, layer.weights, strict=True)
        ]
        bias, (directions, rows, _) = constant(operand(layer.node, BIAS)), layer.weights[0].shape
        bias = np.zeros((directions, 2 * rows), np.float32) if bias is None else bias
        self._biases = bias.reshape(directions, 2, rows)
        self._stored = ""

    def write(self) -> str:
        """Replace the node. Return the name of a stored weight."""
        f = Formula(self._builder, self._node, self._opset)
        scans = [self._scan(f, direction) for direction in range(len(self._biases))]
        # Y is [steps, directions, batch, hidden], and Y_h lacks the steps.
        for old, position, axis in zip(self._node.outputs, (1, 0), (1, 0), strict=False):
            if old.uses() or old.is_graph_output():
                parts = [f.over("Unsqueeze", scan[position], [axis]) for scan in scans]
                take_over(old, parts[0] if len(parts) == 1 else f("Concat", *parts, axis=axis))
        self._builder.graph.remove(self._node, safe=True)
        return self._stored

    def _scan(self, f: Formula, direction: int) -> Sequence[ir.Value]:
        assert f.x is not None
        inputs = self._product(f, f.x, 0, direction, slice(None))
        if (initial := operand(self._node, INITIAL_STATE)) is not None:
            state = f("Gather", initial, f.builder.constant(self._layer.name, np.array(direction)))
        else:
            batch = f("Gather", f("Shape", f.x), f.ints([1]))
            state = f("ConstantOfShape", f("Concat", batch, f.ints([self._hidden]), axis=0))
        is_backward = int(direction == 1 or attribute(self._node, "direction") == "reverse")
        return f.builder.node(
            "Scan",
            [state, inputs],
            *(f"{self._layer.name}_{part}" for part in ("last_state", "states")),
            body=self._body(direction),
            num_scan_inputs=1,
            scan_input_directions=[is_backward],
            scan_output_directions=[is_backward],
        ).outputs

    def _body(self, direction: int) -> ir.Graph:
        names = (self._builder.free_name(f"{self._layer.name}_{part}") for part in ("h", "x"))
        h, x = (ir.val(name, _FLOAT, [None, None]) for name in names)
        body = ir.Graph([h, x], [], nodes=[], name=f"{self._layer.name}_step")
        f = Formula(self._builder.within(body), self._node, self._opset)
        count = len(self._layer.activations) // len(self._biases)
        activations = self._layer.activations[direction * count :]
        if self._node.op_type == "RNN":
            new = f(activations[0], f("Add", x, self._product(f, h, 1, direction, slice(None))))
        else:
            new = self._gru_step(f, h, x, direction, *activations[:2])
        body.outputs.extend([new, f("Identity", new)])
        for value in body.outputs:
            value.dtype = _FLOAT
        return body

    def _gru_step(
        self, f: Formula, h: ir.Value, x: ir.Value, direction: int, gate: str, squash: str
    ) -> ir.Value:
        """The new h is n + z·(h − n). The reset gate r scales h, or its product, within n."""
        size = self._hidden
        x_gates, x_new = self._split(f, x, [2 * size, size])
        if resets_after := attribute(self._node, "linear_before_reset", 0):
            whole = self._product(f, h, 1, direction, slice(None))
            h_gates, h_new = self._split(f, whole, [2 * size, size])
        else:
            h_gates = self._product(f, h, 1, direction, slice(2 * size))
        z, r = self._split(f, f(gate, f("Add", x_gates, h_gates)), [size, size])
        if resets_after:
            h_new = f("Mul", r, h_new)
        else:
            h_new = self._product(f, f("Mul", r, h), 1, direction, slice(2 * size, None))
        n = f(squash, f("Add", x_new, h_new))
        return f("Add", n, f("Mul", z, f("Sub", h, n)))

    def _split(self, f: Formula, x: ir.Value, sizes: list[int]) -> Sequence[ir.Value]:
        names = [f"{x.name}_part"] * len(sizes)
        return f.builder.node("Split", [x, f.ints(sizes)], *names, axis=1).outputs

    def _product(
        self, f: Formula, x: ir.Value, which: int, direction: int, rows: slice
    ) -> ir.Value:
        """Multiply by some rows of W or R, in the form that onnxruntime fuses, and add the bias."""
        name, builder = self._layer.name, f.builder
        integers, scales = (part[direction, rows] for part in self._matrices[which])
        stored = builder.constant(f"{name}_weight_quantized", integers.T)
        zeros = builder.constant(f"{name}_weight_zero_point", np.zeros(len(scales), np.int8))
        parts = (f"{name}_{part}" for part in ("quantized", "scale", "zero_point"))
        quantized, scale, zero_point = builder.node("DynamicQuantizeLinear", [x], *parts).outputs
        sums = f("Cast", f("MatMulInteger", quantized, stored, zero_point, zeros), to=_FLOAT)
        self._stored = name_of(stored)
        return f(
            "Add", f("Mul", sums, f("Mul", scale, scales)), self._biases[direction, which, rows]
        )
