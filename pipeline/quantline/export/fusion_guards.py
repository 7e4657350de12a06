"""Small rewrites that make a runtime read the graph as the plan means it. None changes a value."""

import math

import numpy as np
import onnx_ir as ir

from quantline.graph.control_flow import is_entry, outermost
from quantline.graph.editing import (
    Builder,
    constant,
    is_op,
    made_by,
    name_of,
    operand,
    sole_consumer,
)
from quantline.graph.layers import Layer
from quantline.graph.saturation import clamp_bounds
from quantline.quantize.grid import real_range
from quantline.quantize.plan import Plan
from quantline.targets.schema import PER_AXIS_OPSET, WIDE_TYPES_OPSET, Target

_PROPAGATED = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def _moves_into_body(node: ir.Node) -> bool:
    """onnxruntime aborts if it carries a pair forward to a tensor that a body captures."""
    return any(
        is_entry(reader) or (is_op(reader, *_PROPAGATED) and _moves_into_body(reader))
        for reader in node.outputs[0].consumers()
    )


class FusionGuards:
    """Steers a runtime's fusions. The emitter fills in `integer` and `dequantized`."""

    def __init__(self, builder: Builder, plan: Plan, target: Target) -> None:
        self.builder, self.plan, self.target = builder, plan, target
        self.integer: dict[str, ir.Value] = {}
        self.dequantized: dict[ir.Value, str] = {}

    def stops_pairs(self, tensor: str) -> bool:
        """Tell whether onnxruntime must be kept from moving the tensor's Q/DQ pair.

        It carries a pair past data movement, also past the Reshape that it puts before a MatMul
        with a one-axis bias. From opset 21, that breaks an int8 pair.
        """
        is_late = self.builder.graph.opset_imports[""] >= WIDE_TYPES_OPSET
        return is_late and self.plan.tensors[tensor].dtype == "int8"

    def keep_fusable(self, layer: Layer) -> None:
        """Write a Relu or Clip with a float result as Max and Min, which compute the same.

        onnxruntime would otherwise give the layer before it no integer kernel.
        """
        clamp = sole_consumer(layer.output)
        bounds = clamp_bounds(clamp) if clamp else None
        if clamp is None or bounds is None:
            return
        result = clamp.outputs[0]
        readers = [self.plan.nodes.get(name_of(reader)) for reader in result.consumers()]
        if not result.is_graph_output() and all(reader and reader.inputs for reader in readers):
            return
        low, high = (self.builder.float32(f"{clamp.name}_bound", b) for b in bounds)
        operands = [layer.output, low]
        if bounds[1] < math.inf:
            operands = [self.builder.op("Max", operands, f"{result.name}_floored"), high]
        clamp.op_type = "Min" if bounds[1] < math.inf else "Max"
        clamp.resize_inputs(2)
        for index, value in enumerate(operands):
            clamp.replace_input_with(index, value)

    def keep_float(self, layer: Layer) -> None:
        """Keep onnxruntime from quantizing a float layer that stands between per-tensor pairs.

        The same scale, repeated for each channel, prevents that. So does a Clip that cuts nothing,
        which costs time but which other runtimes accept.
        """
        name = self._pair_before(layer.input)
        if name is None:
            return
        if not is_op(layer.node, "Conv", "ConvTranspose", "Gemm"):
            has_pair = self.plan.nodes[layer.name].precision == "int8_weights"
            if has_pair and not self.target.runs_in_onnxruntime:
                self._clip_nothing(layer.node, 1 - layer.weight_index)
            return
        tensor, builder, channels = self.plan.tensors[name], self.builder, layer.input_channels
        if not (self.target.runs_in_onnxruntime and self.target.has_opset(PER_AXIS_OPSET)):
            self._clip_nothing(layer.node, 0)
            return
        scale = builder.constant(f"{name}_scales", np.full(channels, tensor.scale, np.float32))
        zero = builder.constant(f"{name}_zeros", np.full(channels, tensor.zero_point, tensor.dtype))
        axis = 0 if layer.node.attributes.get_int("transA", 0) else 1
        inputs = [self.integer[name], scale, zero]
        real = builder.op("DequantizeLinear", inputs, f"{name}_float", axis=axis)
        layer.node.replace_input_with(0, real)

    def keep_operator_float(self, node: ir.Node) -> None:
        """Keep a vendor's tool from taking a float operator between pairs for an integer one."""
        planned, source = self.plan.nodes.get(name_of(node)), operand(node, 0)
        if planned is None or planned.inputs or (name := self._pair_before(source)) is None:
            return
        if is_op(node, *_PROPAGATED) and (self.stops_pairs(name) or _moves_into_body(node)):
            self._clip_nothing(node, 0)
            return
        if not self.target.float_is_costly or node.op_type not in self.target.operators:
            return
        follower = sole_consumer(node.outputs[0])
        ends = [*node.outputs, *(follower.outputs if follower and clamp_bounds(follower) else ())]
        if any(is_op(r, "QuantizeLinear") for v in ends for r in v.consumers()):
            self._clip_nothing(node, 0)

    def keep_sum_apart(self, node: ir.Node) -> None:
        """Write a float Add as a Sum, which onnxruntime does not fuse, where that would do harm.

        On a CPU, its SkipLayerNormalization takes about four times as long as the two apart. And
        an integer MatMul on two axes would become a float Gemm, as in a recurrent cell's xW + hR.
        """
        planned = self.plan.nodes.get(name_of(node))
        if not (self.target.runs_in_onnxruntime and is_op(node, "Add")):
            return
        # A Gemm would take a Sum's other term for its bias, and lose its integer kernel.
        are_terms = all(
            constant(term) is None and not made_by(term, "Gemm") for term in node.inputs
        )
        is_float = planned is not None and planned.precision == "float32"
        feeds_norm = is_op(sole_consumer(node.outputs[0]), "LayerNormalization")
        has_product = any(map(self._is_integer_matrix_product, node.inputs))
        if is_float and are_terms and (has_product or (feeds_norm and self.target.runs_here)):
            node.op_type = "Sum"

    def _is_integer_matrix_product(self, value: ir.Value | None) -> bool:
        planned = self.plan.nodes.get(name_of(made_by(value, "MatMul")))
        has_two_axes = value is not None and len(value.shape or ()) == 2
        return has_two_axes and planned is not None and planned.precision == "int8"

    def _pair_before(self, value: ir.Value | None) -> str | None:
        """Name the tensor that the value dequantizes. onnxruntime looks into no outer graph."""
        if value is None:
            return None
        return self.dequantized.get(value if self.target.runs_in_onnxruntime else outermost(value))

    def _clip_nothing(self, node: ir.Node, position: int) -> None:
        value = node.inputs[position]
        name = self._pair_before(value)
        assert name is not None
        ends = real_range(self.plan.tensors[name])
        bounds = [self.builder.float32(f"{name}_bound", 2 * end) for end in ends]
        clipped = self.builder.op("Clip", [value, *bounds], f"{name}_float")
        node.replace_input_with(position, clipped)

    def split_pairs(self) -> None:
        """Give each reader its own pair. A port keeps one QuantizeLinear, which may be removed."""
        for real, name in self.dequantized.items():
            dequantizer = real.producer()
            assert dequantizer is not None
            integer, *parameters = dequantizer.inputs
            quantizer = integer.producer() if integer else None
            for node, position in list(real.uses())[not real.is_graph_output() :]:
                own = integer
                if quantizer and name not in self.plan.choices.rounded:
                    own = self.builder.op("QuantizeLinear", quantizer.inputs, f"{name}_quantized")
                inputs = [own, *parameters]
                copy = self.builder.op("DequantizeLinear", inputs, f"{name}_dequantized")
                node.replace_input_with(position, copy)
