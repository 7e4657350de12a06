"""Writing integer weights into a graph, in the forms that onnxruntime runs fastest."""

import hashlib

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import Builder, constant, is_op, name_of, take_over
from quantline.graph.layers import Layer
from quantline.quantize.grid import MIN_SCALE
from quantline.quantize.weights import BLOCK, RoundedWeight, with_offsets_in_bias
from quantline.signature import Array


class WeightWriter:
    def __init__(self, builder: Builder, unsigned: bool) -> None:
        self.builder, self.unsigned = builder, unsigned
        self._stored: dict[tuple[object, ...], ir.Value] = {}
        self._tables: list[ir.Value] = []
        self._dynamic: dict[tuple[ir.Value, bool], list[ir.Value]] = {}

    def for_integer_kernel(
        self, layer: Layer, weight: RoundedWeight, two_axis_bias: bool = False
    ) -> str:
        """Put the weight, and its integer bias if it has one, behind DequantizeLinear.

        Returns the name of the stored weight.
        """
        rows, zero_point = self._as_stored(weight)
        stored = self._store(layer.name, layer.from_rows(rows))
        real = self._dequantize(stored, weight.scale, zero_point, layer.axis)
        layer.node.replace_input_with(layer.weight_index, real)
        is_batched = layer.node.op_type == "MatMul" and len(layer.input.shape or ()) > 2
        shape = (1, -1) if two_axis_bias and is_batched else (-1,)
        if bias := weight.integer_bias:
            value = self.builder.constant(
                f"{layer.name}_bias_quantized", bias.values.reshape(shape)
            )
            zeros = np.zeros_like(bias.scale, bias.values.dtype)
            layer.set_bias(self._dequantize(value, bias.scale, zeros, len(shape) - 1))
        else:
            self._set_float_bias(layer, weight, shape)
        return name_of(stored)

    def for_block_kernel(self, layer: Layer, weight: RoundedWeight) -> None:
        """Write 4-bit blocks along the summed axis, which onnxruntime fuses into MatMulNBits."""
        stored = self._store(layer.name, weight.rows.T.astype(ir.DataType.INT4.numpy()))
        scale = self._store(layer.name, weight.scale.T, "scale")
        real = self.builder.op(
            "DequantizeLinear", [stored, scale], f"{layer.name}_weight", axis=0, block_size=BLOCK
        )
        layer.node.replace_input_with(layer.weight_index, real)
        layer.node.attributes.pop("transB", None)
        self._set_float_bias(layer, weight)

    def for_float_kernel(self, layer: Layer, weight: RoundedWeight) -> None:
        """Dequantize by Cast and Mul, which fold on loading; DequantizeLinear would always run."""
        node, scale = layer.node, weight.scale
        stored = self._store(layer.name, layer.from_rows(weight.rows))
        if scale.ndim:
            scale = scale.reshape(-1, *[1] * (layer.weight.ndim - layer.axis - 1))
        factor = self.builder.constant(f"{layer.name}_weight_scale", scale)
        if node.op_type == "Gather":
            self._scale_after_lookup(layer, stored, factor, bool(scale.ndim), weight.columns)
            return
        real = self._times(stored, factor, f"{layer.name}_weight")
        node.replace_input_with(layer.weight_index, real)
        self._set_float_bias(layer, weight)

    def for_dynamic_kernel(
        self, layer: Layer, weight: RoundedWeight, per_row: bool, offsets: list[float] | None = None
    ) -> str:
        """Write the layer in the form that onnxruntime fuses; return the int8 weight's name.

        With `offsets` m it computes W·(x − m) + W·m, so that only x − m is rounded.
        """
        node, builder, name = layer.node, self.builder, layer.name
        if offsets:
            weight = with_offsets_in_bias(weight, np.array(offsets, np.float32))
        if (layer.input, per_row) not in self._dynamic:
            source = layer.input
            if offsets:
                mean = builder.float32(f"{source.name}_mean", np.array(offsets))
                source = builder.op("Sub", [source, mean], f"{source.name}_centered")
            self._dynamic[layer.input, per_row] = self._quantize_at_run_time(source, per_row)
        integers, input_scale, zero_point, *row_peaks = self._dynamic[layer.input, per_row]
        rows, middle = self._as_stored(weight)
        stored = self._store(name, layer.from_rows(rows) if layer.is_stack else rows.T)
        zeros = builder.constant(f"{name}_weight_zero_point", middle)
        sums = builder.op("MatMulInteger", [integers, stored, zero_point, zeros], f"{name}_sums")
        scales = [input_scale, builder.constant(f"{name}_weight_scale", weight.scale)]
        result = self._times(sums, builder.op("Mul", scales, f"{name}_scale"), name)
        if per_row:
            result = builder.op("Mul", [result, *row_peaks], f"{name}_rescaled")
        if weight.bias is not None:
            bias = builder.float32(f"{name}_bias", weight.bias)
            if node.op_type == "Gemm" or layer.bias_slot is None:
                result = builder.op("Add", [result, bias], f"{name}_biased")
            else:
                layer.set_bias(bias)
        take_over(node.outputs[0], result)
        return name_of(stored)

    def for_score_product(self, node: ir.Node, limit: int) -> str:
        """Quantize a product of queries and keys dynamically, and return the keys' name.

        The keys take the weight's part. They are int8, as onnxruntime uses VNNI for no other type.
        """
        builder, name, (queries, keys) = self.builder, name_of(node), node.inputs
        assert queries is not None
        integers, query_scale, zero_point = self._quantize_at_run_time(queries, per_row=False)
        sizes = builder.op("Abs", [keys], f"{name}_key_sizes")
        peak = builder.op("ReduceMax", [sizes], f"{name}_key_peak", keepdims=0)
        steps = builder.float32(f"{name}_key_limit", limit)
        tiny = builder.float32(f"{name}_tiny", MIN_SCALE)
        step = builder.op("Div", [peak, steps], f"{name}_key_step")
        key_scale = builder.op("Max", [step, tiny], f"{name}_keys_scale")
        zero = builder.constant(f"{name}_keys_zero_point", np.array(0, np.int8))
        signed = builder.op("QuantizeLinear", [keys, key_scale, zero], f"{name}_keys_quantized")
        sums = builder.op("MatMulInteger", [integers, signed, zero_point, zero], f"{name}_sums")
        scale = builder.op("Mul", [query_scale, key_scale], f"{name}_scale")
        take_over(node.outputs[0], self._times(sums, scale, name))
        return name_of(signed)

    def share_tables(self) -> None:
        """Read a table from a layer that stores it transposed. Loading folds the Transpose."""
        for table in dict.fromkeys(self._tables):
            array = constant(table)
            if array is None or not any(key[0] == array.shape[::-1] for key in self._stored):
                continue
            twin = self._stored.get(_key(np.ascontiguousarray(array.T)))
            if twin not in (None, table) and all(is_op(n, "Gather") for n in table.consumers()):
                rows = self.builder.op("Transpose", [twin], f"{table.name}_shared")
                rows.type, rows.shape = table.type, table.shape
                table.replace_all_uses_with(rows)

    def _quantize_at_run_time(self, source: ir.Value, per_row: bool) -> list[ir.Value]:
        """Return the integers, their scale and zero point, and any per-token divisors."""
        builder, name = self.builder, name_of(source)
        peaks = []
        if per_row:
            sizes = builder.op("Abs", [source], f"{name}_sizes")
            if builder.graph.opset_imports[""] >= 18:
                axes = builder.constant(f"{name}_row_axis", np.array([-1], np.int64))
                peak = builder.op("ReduceMax", [sizes, axes], f"{name}_largest")
            else:
                peak = builder.op("ReduceMax", [sizes], f"{name}_largest", axes=[-1])
            tiny = builder.float32(f"{name}_tiny", MIN_SCALE)
            peaks = [builder.op("Add", [peak, tiny], f"{name}_row_peaks")]
            inverse = builder.op("Reciprocal", peaks, f"{name}_row_factors")
            source = builder.op("Mul", [source, inverse], f"{name}_unit_rows")
        outputs = [f"{name}_{part}" for part in ("quantized", "scale", "zero_point")]
        return [*builder.node("DynamicQuantizeLinear", [source], *outputs).outputs, *peaks]

    def _scale_after_lookup(
        self, layer: Layer, table: ir.Value, factor: ir.Value, per_row: bool, columns: Array | None
    ) -> None:
        """Dequantize only the rows that are looked up, so the table stays small in memory."""
        node, rows = layer.node, layer.node.outputs[0]
        if per_row:
            factor = self.builder.op("Gather", [factor, layer.input], f"{layer.name}_row_scales")
        node.replace_input_with(0, table)
        cast = self.builder.node("Cast", [None], f"{layer.name}_float", to=ir.DataType.FLOAT)
        real = self.builder.op("Mul", [cast.outputs[0], factor], f"{layer.name}_rows")
        if columns is not None:
            factors = self.builder.float32(f"{layer.name}_column_scales", columns)
            real = self.builder.op("Mul", [real, factors], f"{layer.name}_rescaled")
        take_over(rows, real)
        self._tables.append(table)
        rows.type = table.type
        cast.replace_input_with(0, rows)

    def _as_stored(self, weight: RoundedWeight) -> tuple[Array, Array]:
        """Return the rows and their zero points."""
        if self.unsigned and weight.rows.dtype == np.int8:
            rows = (weight.rows.astype(np.int16) + 128).astype(np.uint8)
            return rows, np.full(weight.scale.shape, 128, np.uint8)
        return weight.rows, np.zeros(weight.scale.shape, weight.rows.dtype)

    def _set_float_bias(
        self, layer: Layer, weight: RoundedWeight, shape: tuple[int, ...] = (-1,)
    ) -> None:
        if weight.bias is not None:
            layer.set_float_bias(weight.bias.reshape(shape), self.builder)

    def _times(self, stored: ir.Value, factor: ir.Value, name: str) -> ir.Value:
        real = self.builder.op("Cast", [stored], f"{name}_float", to=ir.DataType.FLOAT)
        return self.builder.op("Mul", [real, factor], f"{name}_dequantized")

    def _store(self, name: str, weight: Array, part: str = "quantized") -> ir.Value:
        """Add a part of a weight, once for all layers that share it and round it alike."""
        array = np.ascontiguousarray(weight)
        if (key := _key(array)) not in self._stored:
            self._stored[key] = self.builder.constant(f"{name}_weight_{part}", array)
        return self._stored[key]

    def _dequantize(self, stored: ir.Value, scale: Array, zero_point: Array, axis: int) -> ir.Value:
        name = name_of(stored).removesuffix("_quantized")
        inputs = [
            stored,
            self.builder.constant(f"{name}_scale", scale),
            self.builder.constant(f"{name}_zero_point", zero_point),
        ]
        attributes = {"axis": axis} if scale.ndim else {}
        return self.builder.op("DequantizeLinear", inputs, f"{name}_dequantized", **attributes)


def _key(array: Array) -> tuple[object, ...]:
    digest = hashlib.sha1(array.view(np.uint8).data, usedforsecurity=False).digest()
    return array.shape, array.dtype, digest
