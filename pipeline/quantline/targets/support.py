"""What a model uses that its target's runtime does not have: operators, types and versions."""

from collections.abc import Iterator

import onnx_ir as ir

from quantline.graph.editing import is_op, name_of, sole_consumer
from quantline.graph.operands import FLOAT, size_arithmetic
from quantline.graph.qdq import grid_after, grid_before, is_dequantizer, is_quantizer
from quantline.graph.standardize import opset_of
from quantline.targets.schema import Target

ALLOWS_FLOAT_KEY = "quantline.allows_float"  # in the metadata, if the config did


def version_faults(model: ir.Model, target: Target) -> Iterator[str]:
    for what, found, most in (
        ("opset", opset_of(model), target.max_opset),
        ("IR version", model.ir_version, target.max_ir_version),
    ):
        if most is not None and found > most:
            yield f"The model has {what} {found}, and {target.name} takes {most} at most."


def support_faults(model: ir.Model, target: Target) -> Iterator[tuple[ir.Node, str]]:
    """Yield each node that the runtime would refuse or leave to another processor, and why."""
    folded = _known_when_loading(model)
    refuses_float = target.prefers_integers and ALLOWS_FLOAT_KEY not in model.metadata_props
    for node in model.graph.all_nodes():
        is_listed = target.has_only is None or node.op_type in target.has_only
        if node in folded or (target.static_graph and is_op(node, "If", "Loop", "Scan")):
            continue  # the second is a rule of its own
        if node.op_type in target.lacks or not is_listed:
            yield node, f"{target.name} has no {node.op_type}"
        elif target.bytes_at_ports_only and target.is_accelerator and _has_inner_bytes(node):
            yield node, f"{target.name} takes uint8 only to cast it, at an input or an output"
        elif target.is_accelerator and (wide := _unusual_type(node)):
            yield node, f"{target.name} has no {wide} tensors"
        elif refuses_float and node.graph is model.graph and _computes_in_float(node, target):
            yield node, f"{node.op_type} is in float, which only some chips run, and as float16"


def _known_when_loading(model: ir.Model) -> set[ir.Node]:
    """Return the nodes that a runtime folds: those of constants, or of fixed sizes."""
    is_fixed = all(v.shape is not None and v.shape.is_static() for v in model.graph.inputs)
    nodes = size_arithmetic(model) if is_fixed else set()
    for node in model.graph.all_nodes():
        given = (v.is_initializer() or v.producer() in nodes for v in node.inputs if v)
        if all(given) and not node.op_type.startswith(("Random", "If", "Loop")):
            nodes.add(node)
    return nodes


def _has_inner_bytes(node: ir.Node) -> bool:
    if is_quantizer(node) or is_dequantizer(node):
        return False  # their types have rules of their own
    values = [v for v in (*node.inputs, *node.outputs) if v and v.dtype == ir.DataType.UINT8]
    at_ports = all(value.is_graph_input() or value.is_graph_output() for value in values)
    return bool(values) and not (at_ports and is_op(node, "Cast", "Identity"))


def _unusual_type(node: ir.Node) -> str | None:
    unusual = (ir.DataType.DOUBLE, ir.DataType.STRING)
    return next(
        (v.dtype.name.lower() for v in node.outputs if v.dtype and v.dtype in unusual), None
    )


def _computes_in_float(node: ir.Node, target: Target) -> bool:
    """Tell whether a float tensor enters or leaves the node other than through a Q/DQ pair."""
    if is_quantizer(node) or is_dequantizer(node) or _is_fused(node, target):
        return False
    settings = is_op(node, "Clip", "Pad", "Pow", "Resize")  # bounds, a fill, an exponent or scales
    inputs = [v for v in node.inputs[: 1 if settings else None] if v and _is_float(v)]
    results = [v for v in node.outputs if name_of(v) and _is_float(v)]
    through = tuple(target.fused_activations)
    return not (all(map(grid_before, inputs)) and all(grid_after(v, through) for v in results))


def _is_fused(node: ir.Node, target: Target) -> bool:
    source = node.inputs[0] if is_op(node, *target.fused_activations) else None
    follows = source is not None and source.producer() and sole_consumer(source) is node
    return bool(follows and grid_after(node.outputs[0]))


def _is_float(value: ir.Value) -> bool:
    return value.dtype in (FLOAT, ir.DataType.FLOAT16)
