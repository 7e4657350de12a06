"""Writes each integer node as QNN takes it: alone between pairs, which all have one type."""

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import Builder, constant, name_of, operand, sole_consumer, take_over
from quantline.graph.layers import Layer
from quantline.graph.qdq import Grid, grid_after, grid_before, is_quantizer
from quantline.quantize.grid import dequantize, quantize, widened
from quantline.quantize.plan import STATIC_PRECISIONS, Plan, TensorPlan
from quantline.targets.schema import OperatorRule, Target, bits_of

_INT32_LIMIT = 2**31 - 2**7  # the largest that float32 holds


class NodeGroups:
    def __init__(self, builder: Builder, plan: Plan, target: Target) -> None:
        self.builder, self.plan, self.target = builder, plan, target

    def give_one_type(self, node: ir.Node) -> None:
        """Put a converting pair on each 8-bit side of a 16-bit node."""
        planned = self.plan.nodes.get(name_of(node))
        if planned is None or planned.precision != "int16" or planned.fused_into:
            return
        rule = self.target.operators.get(node.op_type) or OperatorRule()
        for position in (p for p in planned.inputs if p not in rule.narrow_inputs):
            if (grid := grid_before(node.inputs[position])) and bits_of(grid.dtype) == 8:
                wide = widened(_as_plan(grid), self.target.activations)
                source = grid.node.outputs[0]
                if grid.values is not None:
                    source = self.builder.constant(
                        f"{source.name}_wide",
                        quantize(dequantize(grid.values, _as_plan(grid)), wide),
                    )
                node.replace_input_with(position, self._pair(source, wide))
        for result in map(self._past_fused_nodes, node.outputs):
            if (grid := grid_after(result)) and bits_of(grid.dtype) == 8:
                wide = widened(_as_plan(grid), self.target.activations)
                if fixed := rule.fixed.get(wide.dtype):
                    wide = wide.but(**fixed.model_dump())
                readers = result.consumers()
                real = self._pair(result, wide)
                for quantizer in readers:
                    quantizer.replace_input_with(0, real)

    def store_norm_bias(self, node: ir.Node) -> None:
        """Store a norm's β as int32, at the input's scale times γ's."""
        rule, planned = self.target.operators.get(node.op_type), self.plan.nodes.get(name_of(node))
        if not (rule and rule.inputs == "norm" and planned and planned.is_integer):
            return
        source, gamma = map(grid_before, node.inputs[:2])
        if source and gamma and (beta := constant(operand(node, 2))) is not None:
            scale = np.float32(_as_plan(source).scale * _as_plan(gamma).scale)
            steps = np.rint(beta / scale).clip(-_INT32_LIMIT, _INT32_LIMIT).astype(np.int32)
            parts = {"quantized": steps, "scale": np.array(scale), "zero": np.array(0, np.int32)}
            inputs = [self.builder.constant(f"{node.name}_bias_{k}", v) for k, v in parts.items()]
            real = self.builder.op("DequantizeLinear", inputs, f"{node.name}_bias")
            node.replace_input_with(2, real)

    def as_gemm(self, layer: Layer) -> None:
        """Write a MatMul and its bias as one Gemm, since their 32-bit sums have no pair."""
        node, shape = layer.node, layer.output.shape
        is_integer = self.plan.nodes[layer.name].precision in STATIC_PRECISIONS
        if not (is_integer and node.op_type == "MatMul" and layer.bias_slot and shape is not None):
            return
        add, position = layer.bias_slot
        result = self._past_fused_nodes(add.outputs[0])
        before, after, bias = grid_before(node.inputs[0]), grid_after(result), add.inputs[position]
        if not (before and after and shape.is_static()):
            return
        node.op_type = "Gemm"
        node.resize_inputs(3)
        node.replace_input_with(2, bias)
        is_end = result is add.outputs[0]
        take_over(add.outputs[0], node.outputs[0])
        self.builder.graph.remove(add, safe=True)
        if len(shape) != 2:
            result, rows = node.outputs[0] if is_end else result, [-1, layer.input_channels]
            node.replace_input_with(0, self._pair(self._reshaped(before, rows), _as_plan(before)))
            readers, real = result.consumers(), self._pair(result, _as_plan(after))
            restored = self._reshaped(grid_before(real) or after, shape.numpy())
            for quantizer in readers:
                quantizer.replace_input_with(0, restored)
            node.outputs[0].shape = result.shape = None
            result.name, restored.name = restored.name, result.name

    def _reshaped(self, grid: Grid, shape: tuple[int, ...] | list[int]) -> ir.Value:
        real = grid.node.outputs[0]
        sizes = self.builder.constant(f"{real.name}_shape", np.array(shape, np.int64))
        return self.builder.op("Reshape", [real, sizes], f"{real.name}_reshaped")

    def _past_fused_nodes(self, value: ir.Value) -> ir.Value:
        while (reader := sole_consumer(value)) and not is_quantizer(reader):
            planned = self.plan.nodes.get(name_of(reader))
            if planned is None or not planned.fused_into:
                break
            value = reader.outputs[0]
        return value

    def _pair(self, value: ir.Value, grid: TensorPlan) -> ir.Value:
        """Quantize and dequantize. A constant is taken to hold the integers already."""
        builder, name = self.builder, f"{value.name}_{grid.dtype}"
        parameters = [
            builder.float32(f"{name}_scale", grid.scale),
            builder.constant(f"{name}_zero_point", np.array(grid.zero_point, grid.dtype)),
        ]
        if constant(value) is None:
            value = builder.op("QuantizeLinear", [value, *parameters], f"{name}_quantized")
        return builder.op("DequantizeLinear", [value, *parameters], f"{name}_dequantized")


def _as_plan(grid: Grid) -> TensorPlan:
    assert grid.scale is not None
    fields = {"dtype": grid.dtype, "scale": grid.scale.item(), "zero_point": grid.zero_point.item()}
    return TensorPlan.model_validate(fields)
