"""Gives the written model the inputs and outputs that the config asks for."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantline.config.schema import Config
from quantline.export.boundary import (
    Removal,
    Wanted,
    joined_parts,
    leading_nodes,
    remove_port_nodes,
    trailing_nodes,
)
from quantline.export.qdq import Exported
from quantline.graph.editing import Builder, constant, is_op, name_of, take_over
from quantline.graph.layers import find_layers
from quantline.graph.outputs import expose
from quantline.graph.saturation import clamp_bounds
from quantline.quantize.grid import retyped
from quantline.quantize.plan import Choices, NodeChoice, TensorPlan
from quantline.quantize.quantized_graph import QuantizedGraph
from quantline.targets.schema import Activations, Target, bits_of
from quantline.workflow.request import Request


def with_interface(request: Request, model: ir.Model, choices: Choices) -> Choices:
    """Keep in float the nodes that will be removed, and give integer ports a scale."""
    settings, edges = request.config.quantization_parameters, _edges(request.config, model)
    rounded: dict[str, int] = dict(choices.rounded)
    if settings.input_dtype != "float32":
        rounded |= dict.fromkeys(edges.inputs, bits_of(settings.input_dtype))
    if "Dequantize" in request.config.model_parameters.remove_node_type:
        layers = {layer.output for layer in find_layers(model).values()}
        # An accelerator's last layer gives 32-bit sums, and 16 bits come nearest to those.
        target = request.target
        wide = (
            target.float_is_costly and not target.is_for_tflite and target.activations.with_bits(16)
        )
        ends = [name for name, v in edges.outputs.items() if _made_by(v, request.target) in layers]
        rounded |= dict.fromkeys(ends, 16 if wide else 8)
    is_float = settings.output_dtype == "float32"
    if bits := request.overrides.output_bits if is_float else bits_of(settings.output_dtype):
        rounded |= dict.fromkeys(edges.outputs, bits)
    choice = NodeChoice(precision="float32", reason="removed from the model, as the config asks")
    return choices.but(rounded=rounded, nodes=choices.nodes | dict.fromkeys(edges.removed, choice))


def removed_nodes(config: Config, model: ir.Model) -> list[str]:
    return _edges(config, model).removed


def remove_interface_nodes(
    request: Request, prepared: ir.Model, graph: QuantizedGraph, exported: Exported
) -> tuple[Removal, list[str]]:
    """Take nodes off `exported.model`, in place. Also warn of each key that removed nothing."""
    config = request.config
    settings, plan, model = config.quantization_parameters, graph.plan, exported.model
    edges = _edges(config, prepared)
    builder, values = Builder(model), ir.convenience.create_value_mapping(model.graph)
    for names, dtype in (
        (edges.inputs, settings.input_dtype),
        (edges.outputs, settings.output_dtype),
    ):
        for name in names:
            if dtype != "float32" and plan.tensors[name].dtype != dtype:
                outer = graph.target.activations.preferring(dtype)
                outer = Activations(dtype=dtype, symmetric=outer.symmetric)
                integer = values[exported.integer_tensors[name]]
                _add_outer_pair(
                    integer, retyped(plan.tensors[name], outer), name in edges.inputs, builder
                )
    model.graph.sort()
    removed = remove_port_nodes(
        model, _removable(config, at_input=True), _removable(config, at_input=False), edges.splits
    )
    return removed, list(_ignored_keys(request, edges, removed))


def _ignored_keys(request: Request, edges: "_Edges", removed: Removal) -> Iterator[str]:
    config = request.config
    if config.quantization_parameters.split_outputs and not edges.splits:
        yield config.about("split_outputs", "no effect, as no Concat makes an output.")
    types = {node.op_type.removesuffix("Linear") for node in removed.nodes}
    for key, done in (
        ("remove_node_type", types),
        ("remove_node_name", removed.names),
    ):
        for item in getattr(config.model_parameters, key):
            if item not in done:
                yield config.about(
                    key, f"no effect for {item}: no such node touches an input or an output."
                )
    for key, kind, names in (
        ("input_dtype", "input", edges.inputs or request.signed_pixels or _has_bytes(request)),
        ("output_dtype", "output", edges.outputs),
    ):
        if getattr(config.quantization_parameters, key) != "float32" and not names:
            yield config.about(key, f"no effect, as the model has no float32 {kind}.")


def _has_bytes(request: Request) -> bool:
    """Tell whether input_dtype only names the type that an image has anyway."""
    is_named = request.config.quantization_parameters.input_dtype == "uint8"
    return is_named and request.writes_tflite and any(spec.is_image for spec in request.inputs)


def dump_layers(exported: Exported, results: Mapping[str, int]) -> None:
    """Add the named results, of the given ranks, to the outputs, as their readers get them."""
    model, builder = exported.model, Builder(exported.model)
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    for name, rank in results.items():
        value, integer = values.get(name), values.get(exported.integer_tensors.get(name, ""))
        if value is None or value.is_graph_output():
            continue
        if integer is not None and (quantizer := integer.producer()):
            real = builder.op("DequantizeLinear", [integer, *quantizer.inputs[1:]], f"{name}_exact")
            value.name, real.name = real.name, value.name
            value = real
        value.type = ir.TensorType(ir.DataType.FLOAT)
        value.shape = value.shape or ir.Shape([None] * rank)
    expose(model, results)


@dataclass(frozen=True)
class _Edges:
    """The float32 tensors that are outermost once the listed nodes are removed."""

    inputs: dict[str, ir.Value]
    outputs: dict[str, ir.Value]
    removed: list[str]
    splits: list[str]  # the outputs that give way to their parts


def _edges(config: Config, model: ir.Model) -> _Edges:
    graph, wanted = model.graph, _removable(config, at_input=True)
    fronts = {value: list(leading_nodes(value, wanted)) for value in graph.inputs}
    may_split = config.quantization_parameters.split_outputs
    splits = [value for value in graph.outputs if may_split and joined_parts(value)]
    ends = [end for v in graph.outputs for end in (joined_parts(v) if v in splits else [v])]
    backs = {value: list(trailing_nodes(value, wanted)) for value in ends}
    joins = [name_of(value.producer()) for value in splits]
    inputs = [chain[-1].outputs[0] if chain else value for value, chain in fronts.items()]
    outputs = [chain[-1].inputs[0] if chain else value for value, chain in backs.items()]
    floats = [
        v for v in (*inputs, *outputs) if v and v.dtype == ir.DataType.FLOAT and constant(v) is None
    ]
    return _Edges(
        {name_of(v): v for v in floats if v in inputs and v.uses() and not v.is_graph_output()},
        {name_of(v): v for v in floats if v in outputs and v.producer()},
        [name_of(node) for chain in (*fronts.values(), *backs.values()) for node in chain] + joins,
        list(map(name_of, splits)),
    )


def _removable(config: Config, at_input: bool) -> Wanted:
    model, settings = config.model_parameters, config.quantization_parameters
    own, other = ("QuantizeLinear", "DequantizeLinear")[:: 1 if at_input else -1]
    is_integer = (settings.input_dtype if at_input else settings.output_dtype) != "float32"

    def wanted(node: ir.Node) -> bool:
        listed = node.op_type.removesuffix("Linear") in model.remove_node_type
        named = not {node.name, node.outputs[0].name}.isdisjoint(model.remove_node_name)
        asked = listed or named or (is_integer and is_op(node, own))
        return asked and not is_op(node, other)

    return wanted


def _made_by(value: ir.Value, target: Target) -> ir.Value:
    """Return the value behind any data movement and clamping."""
    while (node := value.producer()) and node.inputs and (source := node.inputs[0]):
        rule = target.operators.get(node.op_type)
        if not (clamp_bounds(node) or (rule and rule.keeps_scale)):
            break
        value = source
    return value


def _add_outer_pair(integer: ir.Value, grid: TensorPlan, at_input: bool, builder: Builder) -> None:
    """Requantize between the caller's integer type and the one that the kernels use."""
    name, quantizer = name_of(integer), integer.producer()
    assert quantizer is not None
    parameters = [
        builder.constant(f"{name}_outer_scale", np.array(grid.scale, np.float32)),
        builder.constant(f"{name}_outer_zero_point", np.array(grid.zero_point, grid.dtype)),
    ]
    outer = builder.node("QuantizeLinear", [None, *parameters], f"{name}_outer")
    real = builder.op("DequantizeLinear", [outer.outputs[0], *parameters], f"{name}_outer_real")
    if at_input:
        outer.replace_input_with(0, quantizer.inputs[0])
        quantizer.replace_input_with(0, real)
    else:
        result = integer.consumers()[0].outputs[0]
        take_over(result, real)
        outer.replace_input_with(0, result)
