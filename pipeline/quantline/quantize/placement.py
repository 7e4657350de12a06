"""Decides which nodes run in integers, from the graph's structure alone.

Layers run in integers where the target has a kernel. Any other operator does so only between
them: its inputs must already be integers, and its result must lead to an integer layer. Decode
tails, masks, norms and shape arithmetic fail that test, and so stay float.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from quantline.graph.control_flow import is_owner
from quantline.graph.editing import attribute, constant, is_op, name_of, operand, sole_consumer
from quantline.graph.layers import Layer, find_layers
from quantline.graph.operands import is_pixels, size_arithmetic
from quantline.graph.recurrent import as_recurrent
from quantline.graph.saturation import clamp_bounds
from quantline.prepare.passes.matching import scalar
from quantline.quantize.plan import FLOAT_PRECISIONS, Choices, NodePlan, Precision
from quantline.signature import Array
from quantline.targets.schema import WIDE_TYPES_OPSET, LayerRule, OperatorRule, Target

_MAX_FACTOR_SPREAD = 4  # beyond it, one scale would round a Mul's small factors coarsely
_MIN_MASK_GAP = 50  # logits this far apart only say which entries a Softmax is to ignore
_BOTH = OperatorRule(inputs="all")


@dataclass
class Placement:
    nodes: dict[str, NodePlan] = field(default_factory=dict)
    # Each quantized tensor, and the tensor whose scale it takes, if it has none of its own.
    tensors: dict[ir.Value, ir.Value | None] = field(default_factory=dict)
    ties: list[list[ir.Value]] = field(default_factory=list)  # each shares one scale
    narrow: set[ir.Value] = field(default_factory=set)  # never 16-bit
    fixed: dict[ir.Value, OperatorRule] = field(default_factory=dict)

    def measured(self) -> list[str]:
        """Return the tensors whose statistics the scales come from."""
        own = (value for value, owner in self.tensors.items() if owner is None)
        return [name_of(value) for value in own if constant(value) is None]

    def root(self, value: ir.Value) -> ir.Value:
        """Return the tensor whose range gives this one its scale."""
        while (owner := self.tensors.get(value)) is not None:
            value = owner
        return value


def place(model: ir.Model, target: Target, choices: Choices) -> Placement:
    return _Placer(model, target, choices).run()


class _Placer:
    def __init__(self, model: ir.Model, target: Target, choices: Choices) -> None:
        self.graph, self.target, self.chosen = model.graph, target, choices.nodes
        self.choices, self.per_row, self.forced = choices, set(choices.per_row), set(choices.forced)
        self.layers, self.scores = find_layers(model), set(choices.integer_scores)
        if target.integer_only:
            sizes = size_arithmetic(model)
            self.forced.update(name_of(node) for node in model.graph if node not in sizes)
        self.result = Placement()
        self.wanted: set[ir.Value] = set()  # lead to an integer layer
        self.produced: set[ir.Value] = set()  # come out of an integer node

    def run(self) -> Placement:
        results = (output for node in self.graph for output in node.outputs)
        for value in [*self.graph.inputs, *results]:
            if value.name in self.choices.rounded:
                self.result.tensors[value] = None
                self.wanted.add(value)
                self.produced.add(value)
            elif self.target.takes_pixels and is_pixels(value):
                self.result.tensors[value] = None
                self.produced.add(value)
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
            if self._is_int8(layer):
                self.wanted.add(layer.input)
                self.result.tensors[layer.input] = None
        elif self.wanted.intersection(node.outputs) or node.name in self.forced:
            if rule := self._rule(node):
                self.wanted.update(_data_inputs(node, rule))
            elif self._is_fusable(node) and (source := node.inputs[0]):
                self.wanted.add(source)

    def _is_int8(self, layer: Layer) -> bool:
        return self._precision_and_reason(layer)[0] == "int8"

    def _precision_and_reason(self, layer: Layer) -> tuple[Precision, str]:
        op_type, bits = layer.node.op_type, self.choices.weight_bits.get(layer.name)
        rule = self.target.layers.get(op_type)
        chosen = self.chosen.get(layer.name)
        if chosen and chosen.precision in FLOAT_PRECISIONS:
            return chosen.precision, chosen.reason
        if chosen and bits == 16:  # 8 bits would be coarser
            return "float32", chosen.reason
        if rule is None:
            return "float32", self._unsupported(layer.node)
        if not np.isfinite(layer.weight).all():
            return "float32", "its weights are not finite"
        if not rule.integer_kernel:
            reason = f"{self.target.name} computes {op_type} in float; its weights are 8-bit"
            return "int8_weights", reason
        adds_axes = op_type == "MatMul" and layer.weight.ndim > max(2, len(layer.input.shape or ()))
        if adds_axes and self.target.backend == "openvino":
            return "float32", "with 8-bit weights, OpenVINO would drop an axis of its result"
        is_3d = self.target.is_for_tflite and layer.weight.ndim > 4
        has_kernel = layer.regular or (layer.is_stack and self.target.runs_in_onnxruntime)
        if not has_kernel or constant(layer.input) is not None or is_3d:
            return "int8_weights", "the integer kernel does not take operands of this form"
        if bits == 4:
            return "int4_weights", "its weights have 4 bits, to make the file smaller"
        if chosen:
            return chosen.precision, chosen.reason
        if self._is_unloadable(layer):
            return "int8_weights", "from opset 21, onnxruntime cannot load it with an int8 vector"
        if layer.name in self.per_row:
            return "dynamic", "finds each input row's range at run time"
        has_widths = layer.name in self.choices.widths or bits is not None
        if self.choices.dynamic and rule.dynamic and not (layer.is_convolution or has_widths):
            return "dynamic", "finds its input's range at run time"
        return "int8", "has an integer kernel"

    def _is_unloadable(self, layer: Layer) -> bool:
        """onnxruntime reshapes a vector for a MatMul with a bias, and breaks its int8 pair."""
        choices, shape = self.choices, layer.input.shape
        is_late = self.graph.opset_imports[""] >= WIDE_TYPES_OPSET
        is_late |= bool(choices.widened or choices.widths or choices.weight_bits)
        is_vector = shape is not None and len(shape) == 1 and layer.bias_slot is not None
        is_free = choices.reaches_all_layers and layer.name not in self.forced
        return is_late and is_vector and is_free and self.target.activations.dtype == "int8"

    def _place_layer(self, layer: Layer) -> None:
        precision, reason = self._precision_and_reason(layer)
        if precision != "int8":
            self._set(layer.node, precision, reason)
            return
        rule = self.target.layers[layer.node.op_type]
        last = layer.bias_slot[0] if layer.bias_slot else layer.node
        rounds = self._rounds_result(layer, last, rule)
        self._set(layer.node, "int8", reason, inputs=(0,), integer_output=rounds)
        if last is not layer.node:
            reason = f"adds the int32 bias of {layer.name}"
            self._set(last, "int8", reason, fused_into=layer.name, integer_output=rounds)
        if rounds:
            self._requantize(last)

    def _rounds_result(self, layer: Layer, last: ir.Node, rule: LayerRule) -> bool:
        asked = (self.choices.widths.get(name_of(node)) for node in (layer.node, last))
        if any(widths and widths.output for widths in asked):
            return True
        if rule.float_output == "unless_needed":
            return layer.output in self.wanted
        follower = sole_consumer(layer.output)
        fused = follower.outputs if follower and self._is_fusable(follower) else ()
        is_rounded = any(value.name in self.choices.rounded for value in (layer.output, *fused))
        return is_rounded or not rule.float_output

    def _place_operator(self, node: ir.Node) -> None:
        rule, chosen = self._rule(node), self.chosen.get(name_of(node))
        if chosen:
            self._set(node, chosen.precision, chosen.reason)
        elif node.name in self.scores:
            self._set(node, "dynamic", "finds the ranges of its queries and keys at run time")
        elif (recurrent := as_recurrent(node)) and (kernel := self.target.layers.get(node.op_type)):
            is_wanted = node.name in self.choices.integer_recurrent
            if is_wanted and kernel.dynamic and recurrent.has_integer_form:
                self._set(node, "dynamic", "finds the ranges of its input and state at run time")
            else:
                reason = f"{self.target.name} has no integer kernel for this {node.op_type}"
                if kernel.dynamic and recurrent.has_integer_form:
                    reason = "it gets integers only where the search times them as faster"
                self._set(node, "int8_weights", reason)
        elif (skip := self._skip_position(node)) is not None:
            self._set(node, "int8", "reads its skip branch as integers", inputs=(skip,))
            self.result.tensors.setdefault(_data_inputs(node, _BOTH)[skip], None)
        elif rule is None:
            self._set(node, "float32", self._unsupported(node))
        elif obstacle := self._impossible(node, rule) or self._pointless(node, rule):
            self._set(node, "float32", obstacle)
        else:
            self._place_in_integers(node, rule)

    def _place_in_integers(self, node: ir.Node, rule: OperatorRule) -> None:
        inputs = _data_inputs(node, rule)
        asked = "integer_only is set" if self.target.integer_only else "the config asks for it"
        reason = asked if node.name in self.forced else "its inputs are integers"
        is_approximate = self._is_approximated(node)
        reason += "; the NPU computes it as a HardSigmoid" * is_approximate
        gives_numbers = node.outputs[0].dtype not in (ir.DataType.BOOL, ir.DataType.INT64)
        details = {"integer_output": gives_numbers, "is_hard_sigmoid": is_approximate}
        self._set(node, "int8", reason, inputs=_data_positions(node, rule), **details)
        for value in inputs:
            self.result.tensors.setdefault(value, None)
        self.result.narrow.update(inputs[p] for p in rule.narrow_inputs if p < len(inputs))
        self.result.narrow.update(node.outputs if rule.narrow_result else ())
        if not gives_numbers:  # a comparison, or an index
            return
        if rule.keeps_scale:
            self.produced.update(node.outputs)
            self.result.tensors.update(dict.fromkeys(node.outputs, inputs[0]))
        elif rule.fixed or rule.shares_scale:
            self.produced.add(node.outputs[0])
            self.result.tensors[node.outputs[0]] = None
            if rule.fixed:
                self.result.fixed[node.outputs[0]] = rule
            else:
                free = (value for value in inputs if not self._has_own_scale(value))
                self.result.ties.append([*free, node.outputs[0]])
        else:
            self._requantize(node)

    def _impossible(self, node: ir.Node, rule: OperatorRule) -> str | None:
        inputs = _data_inputs(node, rule)
        arrays = [array for array in map(constant, inputs) if array is not None]
        if is_op(node, "MatMul") and arrays:
            return "its weight is not a float32 matrix"
        floats = (ir.DataType.FLOAT,) if node.name in self.forced else (ir.DataType.FLOAT, None)
        if any(value.dtype not in floats for value in inputs):
            return "it does not work on floats"
        if not all(array.size and np.isfinite(array).all() for array in arrays):
            return "its constant is not finite"
        if rule.inputs == "norm" and not _is_plain_norm(node):
            return "its scale or bias is no constant, or its statistics are used"
        if _pads_off_grid(node):
            return "its input's scale might not hold the value that it pads with"
        if self.target.is_for_tflite and is_op(node, "Pow") and scalar(node.inputs[1]) != -0.5:
            return "TFLite has no integer kernel for this exponent"
        # Under integer_only, such an input is converted to the shared scale.
        converts = self.target.integer_only
        if rule.shares_scale and not converts and any(map(self._has_own_scale, inputs)):
            return "its inputs would have to share a scale, and one of them has its own"
        return None

    def _is_approximated(self, node: ir.Node) -> bool:
        return self.target.approximates and is_op(node, "Sigmoid")

    def _has_own_scale(self, value: ir.Value) -> bool:
        root = self.result.root(value)
        return root in self.result.fixed or constant(root) is not None

    def _pointless(self, node: ir.Node, rule: OperatorRule) -> str | None:
        if node.name in self.forced:
            return None
        inputs, on_chip = _data_inputs(node, rule), self.target.float_is_costly
        is_wanted = bool(self.wanted.intersection(node.outputs))
        opens = on_chip and rule.keeps_scale and is_wanted and inputs[0].is_graph_input()
        if not (self.produced.intersection(inputs) or opens):
            return "its input is not quantized"
        # One input cannot join unlike ranges, so an accelerator may as well finish such a tail.
        if not (is_wanted or (on_chip and len(inputs) == 1 and not self._is_approximated(node))):
            return "no integer layer needs its result, so rounding it would gain nothing"
        for position, value in enumerate(() if opens else inputs):
            if value not in self.result.tensors and not _quantizes_well(node, value):
                return f"its input at position {position} is not quantized"
        return None

    def _skip_position(self, node: ir.Node) -> int | None:
        """Find the skip input of a residual Add that the runtime fuses into a convolution."""
        if not (self.target.quantizes_skips and is_op(node, "Add")):
            return None
        inputs = _data_inputs(node, _BOTH)
        for position, value in enumerate(inputs):
            layer = self.layers.get(name_of(value.producer()))
            if layer and layer.is_convolution and sole_consumer(value) is node:
                skip = inputs[1 - position]
                usable = self._is_int8(layer) and constant(skip) is None and skip is not value
                return 1 - position if usable else None
        return None

    def _requantize(self, node: ir.Node) -> None:
        """Quantize the node's result, after the activation if one can be fused."""
        output = node.outputs[0]
        follower = sole_consumer(output)
        is_seen = output.name in self.choices.rounded
        if follower is not None and self._is_fusable(follower) and not is_seen:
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
        if rule is None or node.name in self.chosen or node.name in self.scores:
            return None
        if rule.on_request and node.name not in self.forced:
            return None
        if node.op_type == "MaxPool" and len(node.outputs) > 1:  # indices are no activations
            return None
        matches = all(attribute(node, key, value) == value for key, value in rule.only_if.items())
        return rule if matches else None

    def _unsupported(self, node: ir.Node) -> str:
        if is_owner(node):
            return "the nodes in its body are listed by themselves"
        if node.op_type in self.target.fused_activations:
            return "it follows no integer kernel that it could be fused into"
        if node.op_type in self.target.layers and node.op_type not in self.target.operators:
            return "its weight is not a float32 constant"
        if (rule := self.target.operators.get(node.op_type)) and rule.on_request:
            return f"{self.target.name} quantizes {node.op_type} only on request, as by run_on_bpu"
        form = " of this form" if node.op_type in self.target.operators else ""
        return f"{self.target.name} has no integer kernel for {node.op_type}{form}"

    def _set(self, node: ir.Node, precision: Precision, reason: str, **details: Any) -> None:
        self.result.nodes[name_of(node)] = NodePlan(
            op_type=node.op_type, precision=precision, reason=reason, **details
        )


def _data_positions(node: ir.Node, rule: OperatorRule) -> tuple[int, ...]:
    first = int(is_op(node, "Where"))  # its condition is no number
    return tuple(p for p in rule.positions(len(node.inputs))[first:] if node.inputs[p] is not None)


def _data_inputs(node: ir.Node, rule: OperatorRule) -> list[ir.Value]:
    return [value for p in _data_positions(node, rule) if (value := node.inputs[p]) is not None]


def _is_plain_norm(node: ir.Node) -> bool:
    has_constants = all(value is None or constant(value) is not None for value in node.inputs[1:])
    return has_constants and not any(v.uses() or v.is_graph_output() for v in node.outputs[1:])


def _pads_off_grid(node: ir.Node) -> bool:
    """Tell whether a Pad's value may lie outside its input's grid.

    Every grid holds 0. Before a MaxPool, a negative value only has to lose.
    """
    fill = operand(node, 2) if is_op(node, "Pad") else None
    if fill is None or attribute(node, "mode", "constant") != "constant":
        return False
    array = constant(fill)
    if array is None:
        return True
    loses = (array < 0).all() and is_op(sole_consumer(node.outputs[0]), "MaxPool")
    return bool(array.any() and not loses)


def _quantizes_well(node: ir.Node, value: ir.Value) -> bool:
    """Tell whether the value is a constant that an integer Add or Mul can take without harm."""
    array = constant(value)
    if array is None:
        return False
    if node.op_type == "Mul":
        return bool(np.abs(array).max() <= _MAX_FACTOR_SPREAD * np.abs(array).min())
    if is_op(node, "InstanceNormalization", "LayerNormalization", "PRelu"):
        return True
    if node.op_type == "Sub":
        return any(other and is_pixels(other) for other in node.inputs)
    return node.op_type == "Add" and not _is_mask(node, array)


def _is_mask(add: ir.Node, array: Array) -> bool:
    reader = sole_consumer(add.outputs[0])
    while reader is not None and is_op(reader, "Add", "Reshape", "Transpose"):
        reader = sole_consumer(reader.outputs[0])
    gap = float(array.max()) - float(array.min())
    return gap >= _MIN_MASK_GAP and is_op(reader, "Softmax", "LogSoftmax")
