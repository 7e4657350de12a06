"""Writes a `QuantizedGraph` as standard ONNX, with QuantizeLinear/DequantizeLinear pairs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantline.export.approximations import approximate
from quantline.export.bodies import (
    copy_blocks_into_bodies,
    keeping_result_shapes,
    unshare_packed_weights,
)
from quantline.export.byte_tensors import bytes_as_quantized, cast_bytes_first
from quantline.export.fp16_nodes import compute_in_float16
from quantline.export.fusion_guards import FusionGuards
from quantline.export.node_groups import NodeGroups
from quantline.export.own_operators import mark_integer_lstms
from quantline.export.qdq_weights import WeightWriter
from quantline.export.recurrent import ScanWriter, store_weights
from quantline.export.short_convolutions import add_second_axis
from quantline.graph.control_flow import nested
from quantline.graph.editing import Builder, constant, name_of, sole_consumer, take_over
from quantline.graph.layers import Layer, find_layers
from quantline.graph.operands import schema_of
from quantline.graph.qdq import grid_before, grid_of, is_quantizer
from quantline.graph.recurrent import find_recurrent
from quantline.graph.saturation import clamp_bounds
from quantline.graph.standardize import opset_of, with_opset
from quantline.prepare.lowering.opset import lower
from quantline.quantize.grid import clamps_like, quantize
from quantline.quantize.plan import STATIC_PRECISIONS, Plan
from quantline.quantize.planner import gets_fourth_channel
from quantline.quantize.quantized_graph import QuantizedGraph
from quantline.quantize.weights import RoundedWeight, key_limit
from quantline.targets.schema import WIDE_TYPES_OPSET, Target


@dataclass(frozen=True)
class Exported:
    model: ir.Model
    integer_tensors: dict[str, str]  # a float tensor's name → that of its integer form
    integer_weights: dict[str, str]  # a layer's name → that of its int8 weight, or its keys


class OnnxExporter:
    """Writes many quantized graphs of one model, and raises that model's opset only once."""

    def __init__(self) -> None:
        self._raised: tuple[ir.Model, ir.Model] | None = None

    def export(self, graph: QuantizedGraph) -> Exported:
        model = graph.model
        if graph.plan.needs_wide_types:  # only then, as many vendors' tools stop at opset 19
            if self._raised is None or self._raised[0] is not model:
                self._raised = model, with_opset(model, WIDE_TYPES_OPSET)
            model = self._raised[1]
        with keeping_result_shapes(model := model.clone()):
            exported = _Emitter(model, graph.plan, graph.target).run(graph)
        opset = _opset_needed(exported.model, graph.plan, graph.target)
        exported = replace(exported, model=nested(exported.model))
        copy_blocks_into_bodies(exported.model)
        lower(exported.model, opset)
        return exported


def _opset_needed(model: ir.Model, plan: Plan, target: Target) -> int:
    """Return the user's own opset, or the first that has the plan's types and integer nodes."""
    needed = max(target.min_opset, plan.least_opset)
    for node in model.graph if target.needs_fused_operators else ():
        if (planned := plan.nodes.get(name_of(node))) and planned.is_integer:
            while needed < opset_of(model) and not schema_of(node, needed):
                needed += 1
    return needed


class _Emitter:
    def __init__(self, model: ir.Model, plan: Plan, target: Target) -> None:
        self.model, self.plan, self.target = model, plan, target
        self.builder = Builder(model)
        self.guards = FusionGuards(self.builder, plan, target)
        self.integer_weights: dict[str, str] = {}

    def run(self, quantized: QuantizedGraph) -> Exported:
        graph, plan, weights = self.model.graph, self.plan, quantized.weights
        layers = find_layers(self.model)
        writer = WeightWriter(self.builder, plan.choices.unsigned_weights)
        integer_weights = self.integer_weights
        for name, weight in weights.items():
            if plan.nodes[name].precision in STATIC_PRECISIONS:
                two_axes = self.guards.stops_pairs(name_of(layers[name].input))
                integer_weights[name] = writer.for_integer_kernel(layers[name], weight, two_axes)
                if self.target.runs_in_onnxruntime and not plan.nodes[name].integer_output:
                    self.guards.keep_fusable(layers[name])
        for node in list(graph):
            if node.name in plan.nodes and plan.nodes[name_of(node)].integer_output:
                self._drop_if_redundant(node)
        values = [*graph.inputs, *graph.initializers.values()]
        for value in [*values, *(output for node in graph for output in node.outputs)]:
            if value.name in plan.tensors and not self._is_inside_kernel(value):
                self._add_pair(value)
        for node in list(graph) if self.target.integer_only else ():
            self._convert_to_shared_scale(node)
        for name, layer in layers.items():
            precision, per_row = plan.nodes[name].precision, name in plan.choices.per_row
            if precision == "dynamic":
                integer_weights[name] = writer.for_dynamic_kernel(
                    layer, weights[name], per_row, plan.offsets.get(name)
                )
            elif precision == "int8" and gets_fourth_channel(layer, plan.choices):
                self._add_input_channel(layer)
            elif precision not in (*STATIC_PRECISIONS, "float16"):
                self.guards.keep_float(layer)
            if precision == "int8_weights" and self.target.runs_in_onnxruntime:
                writer.for_float_kernel(layer, weights[name])
            elif precision == "int8_weights":  # other runtimes fold this form
                writer.for_integer_kernel(layer, weights[name])
            elif precision == "int4_weights":
                writer.for_block_kernel(layer, weights[name])
                self.guards.keep_fusable(layer)
        short = (n for n in plan.choices.short_convolutions if n in layers)
        in_float = (n for n in short if plan.nodes[n].precision in ("int8_weights", "float32"))
        add_second_axis(map(layers.__getitem__, in_float), self.builder)
        writer.share_tables()
        self._write_recurrent(quantized.recurrent)
        scores, limit = set(plan.score_products), key_limit(plan.choices.limit_pairs)
        for node in list(graph):
            if node.name in scores:
                integer_weights[name_of(node)] = writer.for_score_product(node, limit)
            self.guards.keep_operator_float(node)
            self.guards.keep_sum_apart(node)
        self._write_as_the_runtime_needs(layers)
        if self.target.pair_for_each_reader:
            self.guards.split_pairs()
        in_fp16 = {name for name, node in plan.nodes.items() if node.precision == "float16"}
        compute_in_float16([node for node in graph if node.name in in_fp16], self.builder)
        graph.sort()
        passes.RemoveUnusedNodesPass()(self.model)
        unshare_packed_weights(self.builder, self.model)
        # The pair of a result that nothing reads, such as one part of a Split, is gone.
        integer_tensors = {n: name_of(v) for n, v in self.guards.integer.items() if v.graph}
        return Exported(self.model, integer_tensors, integer_weights)

    def _write_recurrent(self, weights: Mapping[str, Sequence[RoundedWeight]]) -> None:
        layers, lstms = find_recurrent(self.model), []
        for name, rounded in weights.items():
            layer, is_integer = layers[name], self.plan.nodes[name].is_integer
            if is_integer and layer.node.op_type != "LSTM":
                self.integer_weights[name] = ScanWriter(layer, rounded, self.builder).write()
            else:
                for_openvino = self.target.backend == "openvino"
                lstms += [store_weights(layer, rounded, self.builder, for_openvino)] * is_integer
        mark_integer_lstms(self.model, lstms)

    def _write_as_the_runtime_needs(self, layers: Mapping[str, Layer]) -> None:
        target, groups = self.target, NodeGroups(self.builder, self.plan, self.target)
        for node in list(self.model.graph):
            if (planned := self.plan.nodes.get(name_of(node))) and planned.inputs:
                if target.approximates and planned.integer_output:
                    approximate(node, self.builder, target)
                if target.one_type_per_node:
                    groups.give_one_type(node)
                groups.store_norm_bias(node)
        if target.one_type_per_node:
            for layer in layers.values():
                groups.as_gemm(layer)
            bytes_as_quantized(self.model)
        if target.bytes_at_ports_only:
            cast_bytes_first(self.model)

    def _convert_to_shared_scale(self, node: ir.Node) -> None:
        """Add a pair for each input that has its own scale where the node takes only one."""
        rule, planned = self.target.operators.get(node.op_type), self.plan.nodes.get(name_of(node))
        if not (rule and rule.shares_scale and planned and planned.inputs):
            return
        quantizer = next(filter(is_quantizer, node.outputs[0].consumers()), None)
        for position, value in enumerate(node.inputs) if quantizer else ():
            assert quantizer is not None
            if (grid := grid_before(value)) and not grid.same_as(grid_of(quantizer)):
                name, parameters = f"{node.name}_input_{position}", quantizer.inputs[1:]
                integer = self.builder.op("QuantizeLinear", [value, *parameters], name)
                real = self.builder.op("DequantizeLinear", [integer, *parameters], f"{name}_real")
                node.replace_input_with(position, real)

    def _add_input_channel(self, layer: Layer) -> None:
        """Pad the integers of the input and of the weight, whose zeros cancel the new channel."""
        source, weight = (value.producer() for value in layer.node.inputs[:2] if value)
        assert source is not None
        assert weight is not None
        if (
            stored := constant(weight.inputs[0])
        ) is None or self.target.activations.dtype != "uint8":
            return
        builder, name = self.builder, f"{layer.name}_padded"
        wider = np.pad(stored, ((0, 0), (0, 1), (0, 0), (0, 0)))
        weight.replace_input_with(0, builder.constant(f"{name}_weight", wider))
        self.integer_weights[layer.name] = name_of(weight.inputs[0])
        pads = builder.constant(f"{name}_channels", np.array([0, 0, 0, 0, 0, 1, 0, 0], np.int64))
        padded = builder.op("Pad", [source.inputs[0], pads], f"{name}_input")
        real = builder.op("DequantizeLinear", [padded, *source.inputs[1:]], f"{name}_dequantized")
        layer.node.replace_input_with(0, real)

    def _is_inside_kernel(self, value: ir.Value) -> bool:
        """Tell whether to omit the pair before a fused activation; only onnxruntime needs it."""
        reader = self.plan.nodes.get(name_of(sole_consumer(value)))
        is_fused = reader is not None and reader.fused_into is not None and bool(reader.inputs)
        return is_fused and not self.target.runs_in_onnxruntime

    def _drop_if_redundant(self, node: ir.Node) -> None:
        """Remove a fused Relu or Clip where quantizing clamps in the same way."""
        bounds, source = clamp_bounds(node), node.inputs[0]
        if not (self.plan.nodes[name_of(node)].fused_into and bounds and source):
            return
        if clamps_like(self.plan.tensors[name_of(node.outputs[0])], *bounds):
            take_over(node.outputs[0], source)
            self.model.graph.remove(node, safe=True)

    def _add_pair(self, value: ir.Value) -> None:
        name, builder = name_of(value), self.builder
        tensor = self.plan.tensors[name]
        uses = list(value.uses())
        parameters = [
            builder.float32(f"{name}_scale", tensor.scale),
            builder.constant(f"{name}_zero_point", np.array(tensor.zero_point, tensor.dtype)),
        ]
        if (array := constant(value)) is not None:
            integer = builder.constant(f"{name}_quantized", quantize(array, tensor))
        else:
            integer = builder.op("QuantizeLinear", [value, *parameters], f"{name}_quantized")
            self.guards.integer[name] = integer
        real = builder.op("DequantizeLinear", [integer, *parameters], f"{name}_dequantized")
        self.guards.dequantized[real] = name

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
