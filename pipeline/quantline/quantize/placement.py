"""Decides which nodes run in integers, from the graph's structure alone.

Layers run in integers where the target has a kernel. Any other operator does so only between
them: its inputs must already be integers, and its result must lead to an integer layer. Decode
tails, masks, norms and shape arithmetic fail that test, and so stay float.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import attribute, constant, is_op, name_of, sole_consumer
from quantline.graph.layers import Layer, find_layers
from quantline.graph.saturation import clamp_bounds
from quantline.quantize.plan import Choices, NodeChoice, NodePlan, Precision
from quantline.targets.schema import OperatorRule, Target

_MAX_FACTOR_SPREAD = 4  # beyond it, one scale would round a Mul's small factors coarsely


@dataclass
class Placement:
    nodes: dict[str, NodePlan] = field(default_factory=dict)
    # Each quantized tensor, and the tensor whose scale it takes, if it has none of its own.
    tensors: dict[ir.Value, ir.Value | None] = field(default_factory=dict)


def place(model: ir.Model, target: Target, choices: Choices) -> Placement:
    return _Placer(model, target, choices).run()


class _Placer:
    def __init__(self, model: ir.Model, target: Target, choices: Choices) -> None:
        self.graph, self.target, self.chosen = model.graph, target, choices.nodes
        self.dynamic, self.per_row = choices.dynamic, set(choices.per_row)
        self.layers = find_layers(model)
        self.result = Placement()
        self.wanted: set[ir.Value] = set()  # lead to an integer layer
        self.produced: set[ir.Value] = set()  # come out of an integer node

    def run(self) -> Placement:
        for node in reversed(self.graph):
            self._mark_wanted(node)
        for node in self.graph:
            if node.name in self.layers:
                self._place_layer(self.layers[name_of(node)])
            elif node.name not in self.result.nodes:
                self._place_operator(node)
        self.result.nodes = {name_of(node): self.result.nodes[name_of(node)] for node in self.graph}
        return self.result

    def _mark_wanted(self, node: ir.Node) -> None:
        if layer := self.layers.get(name_of(node)):
            if self._layer_choice(layer).precision == "int8":
                self.wanted.add(layer.input)
                self.result.tensors[layer.input] = None
        elif self.wanted.intersection(node.outputs):
            if rule := self._rule(node):
                self.wanted.update(_data_inputs(node, rule))
            elif self._is_fusable(node) and (source := node.inputs[0]):
                self.wanted.add(source)

    def _layer_choice(self, layer: Layer) -> NodeChoice:
        op_type = layer.node.op_type
        rule = self.target.layers.get(op_type)
        chosen = self.chosen.get(layer.name)
        if chosen and chosen.precision == "float32":
            return chosen
        if rule is None:
            return NodeChoice(precision="float32", reason=self._unsupported(layer.node))
        if not np.isfinite(layer.weight).all():
            return NodeChoice(precision="float32", reason="its weights are not finite")
        if not rule.integer_kernel:
            reason = f"{self.target.name} computes {op_type} in float; its weights are 8-bit"
            return NodeChoice(precision="int8_weights", reason=reason)
        if not layer.regular or constant(layer.input) is not None:
            reason = "the integer kernel does not take operands of this form"
            return NodeChoice(precision="int8_weights", reason=reason)
        if chosen:
            return chosen
        if layer.name in self.per_row:
            return NodeChoice(
                precision="dynamic", reason="finds each input row's range at run time"
            )
        if self.dynamic and rule.dynamic and not layer.is_convolution:
            return NodeChoice(precision="dynamic", reason="finds its input's range at run time")
        return NodeChoice(precision="int8", reason="has an integer kernel")

    def _place_layer(self, layer: Layer) -> None:
        choice = self._layer_choice(layer)
        if choice.precision != "int8":
            self._set(layer.node, choice.precision, choice.reason)
            return
        rule = self.target.layers[layer.node.op_type]
        last, rounds = layer.bias_slot[0] if layer.bias_slot else layer.node, not rule.float_output
        self._set(layer.node, "int8", choice.reason, inputs=(0,), integer_output=rounds)
        if last is not layer.node:
            reason = f"adds the int32 bias of {layer.name}"
            self._set(last, "int8", reason, fused_into=layer.name, integer_output=rounds)
        if rounds:
            self._requantize(last)

    def _place_operator(self, node: ir.Node) -> None:
        rule = self._rule(node)
        if rule is None:
            chosen = self.chosen.get(name_of(node))
            self._set(node, "float32", chosen.reason if chosen else self._unsupported(node))
        elif obstacle := self._obstacle(node, rule):
            self._set(node, "float32", obstacle)
        else:
            inputs = _data_inputs(node, rule)
            reason, positions = "lies between integer layers", tuple(range(len(inputs)))
            self._set(node, "int8", reason, inputs=positions, integer_output=True)
            for value in inputs:
                self.result.tensors.setdefault(value, None)
            if rule.keeps_scale:
                self.produced.update(node.outputs)
                self.result.tensors.update(dict.fromkeys(node.outputs, inputs[0]))
            else:
                self._requantize(node)

    def _obstacle(self, node: ir.Node, rule: OperatorRule) -> str | None:
        inputs = _data_inputs(node, rule)
        if is_op(node, "MatMul") and any(constant(value) is not None for value in inputs):
            return "its weight is not a float32 matrix"
        if not self.produced.intersection(inputs):
            return "its input is not quantized"
        if not self.wanted.intersection(node.outputs):
            return "no integer layer needs its result, so rounding it would gain nothing"
        for value in inputs:
            if value not in self.result.tensors and not _quantizes_well(node, value):
                return f"its input {value.name} is not quantized"
        return None

    def _requantize(self, node: ir.Node) -> None:
        """Quantize the node's result, after the activation if one can be fused."""
        output = node.outputs[0]
        follower = sole_consumer(output)
        if follower is not None and self._is_fusable(follower):
            details = {"inputs": (0,), "integer_output": True, "fused_into": node.name}
            self._set(follower, "int8", f"fused into {node.name}", **details)
            self.result.tensors[output] = follower.outputs[0]
            output = follower.outputs[0]
        self.produced.add(output)
        self.result.tensors[output] = None

    def _is_fusable(self, node: ir.Node) -> bool:
        allowed = node.op_type in self.target.fused_activations and node.name not in self.chosen
        return allowed and clamp_bounds(node) is not None

    def _rule(self, node: ir.Node) -> OperatorRule | None:
        rule = self.target.operators.get(node.op_type) if node.domain == "" else None
        if rule is None or node.name in self.chosen:
            return None
        if node.op_type == "MaxPool" and len(node.outputs) > 1:  # indices are no activations
            return None
        matches = all(attribute(node, key, value) == value for key, value in rule.only_if.items())
        return rule if matches else None

    def _unsupported(self, node: ir.Node) -> str:
        if node.op_type in self.target.fused_activations:
            return "it follows no integer kernel that it could be fused into"
        if node.op_type in self.target.layers and node.op_type not in self.target.operators:
            return "its weight is not a float32 constant"
        form = " of this form" if node.op_type in self.target.operators else ""
        return f"{self.target.name} has no integer kernel for {node.op_type}{form}"

    def _set(self, node: ir.Node, precision: Precision, reason: str, **details: Any) -> None:
        self.result.nodes[name_of(node)] = NodePlan(
            op_type=node.op_type, precision=precision, reason=reason, **details
        )


def _data_inputs(node: ir.Node, rule: OperatorRule) -> list[ir.Value]:
    inputs = node.inputs if rule.inputs == "all" else node.inputs[:1]
    return [value for value in inputs if value is not None]


def _quantizes_well(node: ir.Node, value: ir.Value) -> bool:
    """Whether the value is a constant that an integer Add or Mul can take without harm."""
    array = constant(value)
    if array is None or not array.size or not np.isfinite(array).all():
        return False
    if node.op_type == "Mul":
        return bool(np.abs(array).max() <= _MAX_FACTOR_SPREAD * np.abs(array).min())
    return node.op_type == "Add"
