"""Recovers what another quantizer did, as a plan for the float model that it started from."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

from quantline.graph.editing import constant, is_op, name_of, sole_consumer
from quantline.graph.layers import find_layers
from quantline.graph.qdq import grid_of, is_dequantizer, is_quantizer, known
from quantline.graph.saturation import clamp_bounds
from quantline.quantize.grid import real_range
from quantline.quantize.plan import Choices, NodePlan, Plan, Precision, TensorPlan
from quantline.targets.schema import Target, bits_of

_TYPES = ("uint8", "int8", "uint16", "int16")
_FOLDED = ("BatchNormalization", "Relu", "Clip", "Add", "Mul")


def recover_plan(
    float_model: ir.Model, quantized: ir.Model, rounded_layers: Collection[str], target: Target
) -> tuple[Plan, dict[str, str]]:
    """Return the plan and each tensor's integer form, going by the names that tensors keep."""
    values = ir.convenience.create_value_mapping(float_model.graph)
    found: dict[str, tuple[str, TensorPlan]] = {}
    for names, integer, grid in _grids(quantized):
        name = next((name for name in names if name in values), None)
        if name is not None and constant(values[name]) is None:
            # A dropped Relu lives on in the grid of the tensor before it.
            clamp = sole_consumer(values[name])
            if clamp and clamp_bounds(clamp) and real_range(grid)[0] == 0:
                name = name_of(clamp.outputs[0])
            found.setdefault(name, (integer, grid))
    tensors = {name: grid for name, (_, grid) in found.items()}
    dynamic = {
        name_of(n.inputs[0]) for n in quantized.graph if n.op_type.startswith("DynamicQuantize")
    }
    survivors = {name_of(value) for node in quantized.graph for value in node.outputs}
    layers = find_layers(float_model)
    nodes: dict[str, NodePlan] = {}
    for node in float_model.graph:
        if node.name in nodes:
            continue
        inputs = tuple(n for n, value in enumerate(node.inputs) if name_of(value) in tensors)
        chain = _folded_followers(node, tensors.keys(), survivors) if inputs else []
        rounds = bool(inputs) and any(
            v.name in tensors for v in (chain[-1] if chain else node).outputs
        )
        precision: Precision = "float32"
        if rounds or (inputs and node.name in rounded_layers):
            is_wide = any(bits_of(tensors[name_of(node.inputs[n])].dtype) > 8 for n in inputs)
            precision = "int16" if is_wide else "int8"
        elif node.name in rounded_layers:
            precision = "dynamic" if layers[name_of(node)].input.name in dynamic else "int8_weights"
        reads = inputs if precision != "float32" else ()
        nodes[name_of(node)] = NodePlan(
            op_type=node.op_type,
            precision=precision,
            reason="as its quantizer left it",
            inputs=reads,
            integer_output=rounds,
        )
        for host, part in zip([node, *chain], chain, strict=False):
            fused = {"reason": f"fused into {node.name}", "inputs": (), "fused_into": host.name}
            nodes[name_of(part)] = nodes[name_of(node)].model_copy(
                update=fused | {"op_type": part.op_type}
            )
        _link_if_moved(node, tensors, target)
    plan = Plan(
        target=target.name,
        activation_dtype=target.activations.dtype,
        symmetric=target.activations.symmetric,
        choices=Choices(),
        nodes={name_of(node): nodes[name_of(node)] for node in float_model.graph},
        tensors=tensors,
    )
    return plan, {name: integer for name, (integer, _) in found.items()}


def _grids(model: ir.Model) -> Iterator[tuple[list[str], str, TensorPlan]]:
    """Yield each quantized tensor's possible float names, its integer name and its grid."""
    for node in model.graph:
        reads_input = is_dequantizer(node) and node.inputs[0] in model.graph.inputs
        grid = grid_of(node) if is_quantizer(node) or reads_input else None
        if grid and grid.scale is not None and not grid.is_per_axis and grid.dtype in _TYPES:
            pairs = filter(is_dequantizer, node.outputs[0].consumers())
            names = [name_of(node.inputs[0]), *(name_of(pair.outputs[0]) for pair in pairs)]
            tensor = _tensor(grid.dtype, grid.scale.item(), grid.zero_point.item())
            yield names, names[0] if reads_input else name_of(node.outputs[0]), tensor
    constants = model.graph.initializers
    for value in (value for node in model.graph for value in node.outputs):  # of QLinear operators
        name = name_of(value).removesuffix("_quantized")
        scale, zero = (known(constants.get(f"{name}_{part}")) for part in ("scale", "zero_point"))
        if (
            name != value.name
            and scale is not None
            and zero is not None
            and scale.size == 1
            and zero.dtype.name in _TYPES
        ):
            yield [name], name_of(value), _tensor(zero.dtype.name, scale.item(), zero.item())


def _tensor(dtype: str, scale: float, zero_point: int) -> TensorPlan:
    return TensorPlan.model_validate({"dtype": dtype, "scale": scale, "zero_point": zero_point})


def _folded_followers(
    node: ir.Node, rounded: Collection[str], survivors: Collection[str]
) -> list[ir.Node]:
    """List the nodes up to a rounded tensor that were folded into this one, or fused with it."""
    chain, value = [], node.outputs[0]
    while value.name not in rounded:
        follower = sole_consumer(value)
        is_gone = value.name not in survivors and is_op(follower, *_FOLDED)
        if follower is None or not (is_gone or is_op(follower, "Relu", "Clip")):
            return []
        chain.append(follower)
        value = follower.outputs[0]
    return chain


def _link_if_moved(node: ir.Node, tensors: dict[str, TensorPlan], target: Target) -> None:
    """Mark a result as derived if the node only moves data and keeps its input's grid."""
    rule = target.operators.get(node.op_type)
    source = name_of(node.inputs[0]) if node.inputs else ""
    for name in map(
        name_of, node.outputs if rule and rule.keeps_scale and source in tensors else ()
    ):
        own, before = tensors.get(name), tensors[source]
        if own and (own.scale, own.zero_point) == (before.scale, before.zero_point):
            link = {"source": "derived", "derived_from": before.derived_from or source}
            tensors[name] = own.model_copy(update=link)
