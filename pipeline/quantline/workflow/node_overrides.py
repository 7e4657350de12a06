"""Applies the config's overrides for single nodes to the prepared graph."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

import onnx_ir as ir

from quantline.config.rules import Rule
from quantline.errors import QuantlineError, first_and_more
from quantline.export.fp16_nodes import float16_positions
from quantline.graph.editing import name_of
from quantline.graph.layers import find_layers
from quantline.graph.recurrent import find_recurrent
from quantline.graph.selection import nodes_between, select_nodes
from quantline.graph.standardize import opset_of
from quantline.quantize.placement import place
from quantline.quantize.plan import Choices, NodeChoice, Widths
from quantline.quantize.tied import could_be_narrow
from quantline.workflow.prepare import Prepared
from quantline.workflow.recurrent import obstacle, with_causes
from quantline.workflow.request import Request


def with_overrides(
    request: Request, prepared: Prepared, choices: Choices
) -> tuple[Choices, list[str]]:
    """Return the choices with the overrides in them, and a warning for each that has no effect."""
    overrides = _NodeOverrides(request, prepared)
    for rule in request.overrides.rules:
        overrides.apply(rule)
    every = [name for name in overrides.layers if name not in overrides.floats] * bool(
        request.overrides.all_bits
    )
    bits = {n: bits for n, bits in overrides.weight_bits.items() if n not in overrides.floats}
    forced = list(dict.fromkeys([*every, *overrides.integer_rules]))
    recurrent = find_recurrent(prepared.model)
    wide = {n for n, one in overrides.widths.items() if 16 in (*one.inputs.values(), one.output)}
    asked = [name for name in forced if name in recurrent and name not in wide]
    choices = choices.but(
        nodes=overrides.floats,
        forced=forced,
        widths=overrides.widths,
        weight_bits=bits,
        integer_recurrent=[name for name in asked if not obstacle(request, recurrent[name])],
    )
    return choices, [*overrides.warnings, *dict.fromkeys(overrides.unmet(choices))]


class _NodeOverrides:
    def __init__(self, request: Request, prepared: Prepared) -> None:
        self.request, self.model, self.absorbed = request, prepared.model, prepared.absorbed
        self.layers, self.warnings = find_layers(self.model), list[str]()
        self.nodes = {name_of(node): node for node in self.model.graph}
        self.floats: dict[str, NodeChoice] = {}
        self.integer_rules: dict[str, Rule] = {}
        self.float_rules: dict[str, Rule] = {}
        self.widths: dict[str, Widths] = {}
        self._not_widened: defaultdict[str, list[str]] = defaultdict(list)  # layers, by key
        self.weight_bits = self._default_weight_bits()

    def _default_weight_bits(self) -> dict[str, Literal[4, 16]]:
        config = self.request.config
        dtype = config.quantization_parameters.weight_dtype
        regular = [layer for layer in self.layers.values() if layer.regular]
        if dtype in ("int8", "uint8"):
            return {}
        if dtype == "int16":
            return {layer.name: 16 for layer in regular}
        if all(layer.is_convolution for layer in regular):
            self._warn("weight_dtype", "no effect, as no MatMul or Gemm has a constant weight.")
        return dict.fromkeys(could_be_narrow(self.layers, self.request.target), 4)

    def apply(self, rule: Rule) -> None:
        selected = self._select(rule)
        if not selected:
            self._warn(
                rule.key, f"no effect for {_label(rule)}, as the prepared graph has no such node."
            )
        for name in selected:
            self._warn_if_fused(name, rule)
            if rule.computes_in == "integers":
                self._to_integers(self.nodes[name], rule)
            else:
                self._to_float(self.nodes[name], rule)

    def unmet(self, choices: Choices) -> Iterator[str]:
        """Yield a warning for each rule that could not be followed for any of its nodes."""
        config, planned = self.request.config, place(self.model, self.request.target, choices).nodes
        planned = with_causes(self.request, self.model, planned, choices)
        for rule in self.request.overrides.rules:
            names = [name for name, own in self.integer_rules.items() if own is rule]
            if names and not any(planned[name].is_integer for name in names):
                message = f"no effect for {_label(rule)}, as {planned[names[0]].reason}."
                yield config.about(rule.key, message)
        biases: defaultdict[str, list[str]] = defaultdict(list)
        for name, rule in self.float_rules.items():
            if host := planned[name].fused_into:
                biases[rule.key].append(f"{name} (of {host})")
        for key, named in biases.items():
            yield config.about(
                key, f"no effect on a bias: {first_and_more(named)}. Name its layer."
            )
        for key, names in self._not_widened.items():
            lack = f"{self.request.target.name} has no int16 weights"
            yield config.about(key, f"no effect on the weight of {first_and_more(names)}: {lack}.")

    def _warn_if_fused(self, name: str, rule: Rule) -> None:
        """Warn if two nodes with opposite overrides were fused into one."""
        earlier = self.float_rules.get(name) or self.integer_rules.get(name)
        parts = {name, *self.absorbed.get(name, ())}
        if (
            earlier
            and earlier.computes_in != rule.computes_in
            and earlier.names != rule.names
            and {*earlier.names, *rule.names} <= parts
        ):
            self._warn(
                earlier.key, f"no effect for {_label(earlier)}, which is fused with {_label(rule)}."
            )

    def _select(self, rule: Rule) -> list[str]:
        model, absorbed = self.model, self.absorbed
        if rule.is_operator:
            return [name for name, node in self.nodes.items() if node.op_type in rule.names]
        starts, ends = (
            [name for pattern in patterns for name in select_nodes(model, pattern, absorbed)]
            for patterns in (rule.starts, rule.names)
        )
        if rule.starts:
            return nodes_between(model, starts, ends)
        return ends if rule.names else list(self.nodes)

    def _to_float(self, node: ir.Node, rule: Rule) -> None:
        name = name_of(node)
        for table in (self.integer_rules, self.widths):
            table.pop(name, None)
        verb = "excluded" if rule.key == "exclude" else f"set to {rule.computes_in}"
        reason = f"{verb} by {_label(rule)} in {rule.key}"
        choice = NodeChoice(precision="float32", reason=reason, origin=rule.key)
        if rule.computes_in == "float16" and float16_positions(node, opset_of(self.model)):
            choice = NodeChoice(precision="float16", reason=reason, origin=rule.key)
        elif rule.computes_in == "float16":
            choice = NodeChoice(precision="float32", reason="it cannot compute in float16")
        self.floats[name] = choice
        if rule.names:
            self.float_rules[name] = rule

    def _to_integers(self, node: ir.Node, rule: Rule) -> None:
        name, layer = name_of(node), self.layers.get(name_of(node))
        for table in (self.floats, self.float_rules):
            table.pop(name, None)
        self.integer_rules[name] = rule
        if self.weight_bits.get(name) == 4:
            del self.weight_bits[name]
        old = self.widths.get(name) or Widths()
        inputs: dict[int, int] = dict(old.inputs)
        for position, bits in sorted(rule.input_bits.items(), key=lambda item: item[0] is not None):
            if position is None:
                inputs = dict.fromkeys(range(len(node.inputs)), bits)
            elif position >= len(node.inputs):
                message = f"{name} has no input {position}. Count from 0 to {len(node.inputs) - 1}."
                raise QuantlineError(self.request.config.about(rule.key, message))
            elif layer and position == layer.weight_index:
                self._set_weight_bits(name, bits, rule)
            else:
                inputs[position] = bits
        if inputs or rule.output_bits:
            asked = {"inputs": inputs, "output": rule.output_bits or old.output}
            self.widths[name] = Widths.model_validate(asked)

    def _set_weight_bits(self, name: str, bits: int, rule: Rule) -> None:
        self.weight_bits.pop(name, None)
        if bits == 16 and "int16" in self.request.target.weights.others:
            self.weight_bits[name] = 16
        elif bits == 16:
            self._not_widened[rule.key].append(name)

    def _warn(self, key: str, message: str) -> None:
        self.warnings.append(self.request.config.about(key, message))


def _label(rule: Rule) -> str:
    if rule.starts:
        return f"the subgraph from {rule.starts[0]!r} to {rule.names[0]!r}"
    return repr(rule.names[0]) if rule.names else "all_node_type"
