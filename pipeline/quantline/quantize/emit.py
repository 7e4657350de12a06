"""emit(graph, plan, weights): writes the plan into a copy of the graph as Q/DQ pairs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantline.graph.editing import Builder, constant, is_op, name_of, sole_consumer, take_over
from quantline.graph.halves import compute_in_float16
from quantline.graph.layers import Layer, find_layers
from quantline.graph.saturation import clamp_bounds
from quantline.quantize.bias import for_kernel
from quantline.quantize.emit_weights import WeightWriter
from quantline.quantize.grid import clamps_like, quantize, real_range
from quantline.quantize.plan import STATIC_PRECISIONS, Plan
from quantline.quantize.weights import RoundedWeight
from quantline.targets.schema import Target


@dataclass(frozen=True)
class Emitted:
    model: ir.Model
    integer_tensors: dict[str, str]  # a float tensor's name → that of its integer form
    integer_weights: dict[str, str]  # a layer's name → that of its int8 weight


def emit(
    model: ir.Model, plan: Plan, weights: Mapping[str, RoundedWeight], target: Target
) -> Emitted:
    return _Emitter(model.clone(), plan, target).run(weights)


class _Emitter:
    def __init__(self, model: ir.Model, plan: Plan, target: Target) -> None:
        self.model, self.plan, self.target = model, plan, target
        self.builder = Builder(model)
        self.integer: dict[str, ir.Value] = {}
        self.dequantized: dict[ir.Value, str] = {}

    def run(self, weights: Mapping[str, RoundedWeight]) -> Emitted:
        graph, plan = self.model.graph, self.plan
        layers = find_layers(self.model)
        writer = WeightWriter(self.builder)
        integer_weights = {}
        for name, weight in weights.items():
            if plan.nodes[name].precision in STATIC_PRECISIONS:
                scale = plan.tensors[name_of(layers[name].input)].scale
                operands = for_kernel(weight, scale, self.target)
                integer_weights[name] = writer.for_integer_kernel(layers[name], *operands)
                if self.target.runs_in_onnxruntime and not plan.nodes[name].integer_output:
                    self._keep_fusable(layers[name])
        for node in list(graph):
            if node.name in plan.nodes and plan.nodes[name_of(node)].integer_output:
                self._drop_if_redundant(node)
        values = [*graph.inputs, *graph.initializers.values()]
        for value in [*values, *(output for node in graph for output in node.outputs)]:
            if value.name in plan.tensors and not self._is_inside_kernel(value):
                self._add_pair(value)
        for name, layer in layers.items():
            if plan.nodes[name].precision == "dynamic":
                integer_weights[name] = writer.for_dynamic_kernel(
                    layer, weights[name], name in plan.choices.per_row
                )
            elif plan.nodes[name].precision not in (*STATIC_PRECISIONS, "float16"):
                self._keep_float(layer)
            if plan.nodes[name].precision == "int8_weights":
                writer.for_float_kernel(layer, weights[name])
            elif plan.nodes[name].precision == "int4_weights":
                writer.for_block_kernel(layer, weights[name])
        halves = {name for name, node in plan.nodes.items() if node.precision == "float16"}
        compute_in_float16([node for node in graph if node.name in halves], self.builder)
        graph.sort()
        passes.RemoveUnusedNodesPass()(self.model)
        integer_tensors = {name: name_of(value) for name, value in self.integer.items()}
        return Emitted(self.model, integer_tensors, integer_weights)

    def _is_inside_kernel(self, value: ir.Value) -> bool:
        """Before a fused activation, only onnxruntime needs a pair to find its kernel."""
        reader = self.plan.nodes.get(name_of(sole_consumer(value)))
        is_fused = reader is not None and reader.fused_into is not None and bool(reader.inputs)
        return is_fused and not self.target.runs_in_onnxruntime

    def _drop_if_redundant(self, node: ir.Node) -> None:
        """Remove a fused Relu or Clip where quantizing clamps in the same way."""
        bounds, source = clamp_bounds(node), node.inputs[0]
        is_fused = self.plan.nodes[name_of(node)].fused_into
        if (
            is_fused
            and bounds
            and source
            and clamps_like(self.plan.tensors[name_of(node.outputs[0])], *bounds)
        ):
            take_over(node.outputs[0], source)
            self.model.graph.remove(node, safe=True)

    def _add_pair(self, value: ir.Value) -> None:
        name, builder = name_of(value), self.builder
        tensor = self.plan.tensors[name]
        uses = list(value.uses())
        parameters = [
            builder.constant(f"{name}_scale", np.array(tensor.scale, np.float32)),
            builder.constant(f"{name}_zero_point", np.array(tensor.zero_point, tensor.dtype)),
        ]
        if (array := constant(value)) is not None:
            integer = builder.constant(f"{name}_quantized", quantize(array, tensor))
        else:
            integer = builder.op("QuantizeLinear", [value, *parameters], f"{name}_quantized")
            self.integer[name] = integer
        real = builder.op("DequantizeLinear", [integer, *parameters], f"{name}_dequantized")
        self.dequantized[real] = name

        # An integer kernel has no float result. Otherwise only integer readers take the detour.
        producer = self.plan.nodes.get(name_of(value.producer()))
        for_all = (producer and producer.integer_output) or name in self.plan.choices.rounded
        if for_all and (quantizer := integer.producer()):
            if value.is_graph_output():
                take_over(value, real)
            else:
                value.replace_all_uses_with(real)
            quantizer.replace_input_with(0, value)
            return
        for node, index in uses:
            reader = self.plan.nodes.get(name_of(node))
            if reader and index in reader.inputs:
                node.replace_input_with(index, real)

    def _keep_fusable(self, layer: Layer) -> None:
        """onnxruntime gives a layer no integer kernel if a Relu or Clip follows it and no
        QuantizeLinear follows that. Max and Min compute the same, and do not have that effect."""
        clamp = sole_consumer(layer.output)
        bounds = clamp_bounds(clamp) if clamp else None
        if clamp is None or bounds is None:
            return
        result = clamp.outputs[0]
        readers = [self.plan.nodes.get(name_of(reader)) for reader in result.consumers()]
        if not result.is_graph_output() and all(reader and reader.inputs for reader in readers):
            return
        low, high = (
            self.builder.constant(f"{clamp.name}_bound", np.array(b, np.float32)) for b in bounds
        )
        operands = [layer.output, low]
        if bounds[1] < math.inf:
            operands = [self.builder.op("Max", operands, f"{result.name}_floored"), high]
        clamp.op_type = "Min" if bounds[1] < math.inf else "Max"
        clamp.resize_inputs(2)
        for index, value in enumerate(operands):
            clamp.replace_input_with(index, value)

    def _keep_float(self, layer: Layer) -> None:
        """onnxruntime quantizes by itself a float layer that reads a per-tensor DequantizeLinear
        and feeds a QuantizeLinear. The same scale, repeated for each channel, prevents that. So
        does a Clip that cuts nothing, which costs time but which other runtimes accept."""
        name = self.dequantized.get(layer.input)
        if name is None or not is_op(layer.node, "Conv", "ConvTranspose", "Gemm"):
            return
        tensor, builder, channels = self.plan.tensors[name], self.builder, layer.input_channels
        if not self.target.runs_in_onnxruntime:
            ends = (np.array(2 * end, np.float32) for end in real_range(tensor))
            operands = [layer.input, *(builder.constant(f"{name}_bound", end) for end in ends)]
            layer.node.replace_input_with(0, builder.op("Clip", operands, f"{name}_float"))
            return
        scale = builder.constant(f"{name}_scales", np.full(channels, tensor.scale, np.float32))
        zero = builder.constant(f"{name}_zeros", np.full(channels, tensor.zero_point, tensor.dtype))
        axis = 0 if layer.node.attributes.get_int("transA", 0) else 1
        inputs = [self.integer[name], scale, zero]
        layer.node.replace_input_with(
            0, builder.op("DequantizeLinear", inputs, f"{name}_float", axis=axis)
        )
