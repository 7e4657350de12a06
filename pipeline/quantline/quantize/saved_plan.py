"""Reads a `_plan.json`, and tells whether it was made for a given graph."""

import json
from pathlib import Path

import onnx_ir as ir

from quantline.calibrate.methods import METHODS
from quantline.errors import QuantlineError
from quantline.files import digest, shown
from quantline.graph.attention import find_score_products
from quantline.graph.control_flow import nested, scope_text
from quantline.graph.layers import find_layers
from quantline.graph.recurrent import RECURRENT
from quantline.quantize.equalization.chains import find_chains
from quantline.quantize.plan import FLOAT_PRECISIONS, FORMAT_VERSION, Choices, NodeChoice, Plan


def graph_digest(model: ir.Model, choices: Choices) -> str:
    """Hash the structure alone, so that a plan also serves retrained weights."""
    model = model if choices.reaches_all_layers else nested(model)
    layers = {name: layer.weight.shape for name, layer in find_layers(model).items()}
    nodes = [(node.name, node.op_type) for node in model.graph]
    return digest(nodes, layers, list(find_chains(model)))


def read_plan(path: Path) -> Plan:
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise QuantlineError(f"{shown(path)} comes from a later Quantline. Upgrade to read it.")
        plan = Plan.model_validate(content)
        if not {plan.choices.range_method, *plan.choices.tensor_methods.values()} <= METHODS.keys():
            raise ValueError("an unknown range method")
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is damaged, or no plan"
        raise QuantlineError(
            f"Cannot read {shown(path)}: {cause}. Give a `_plan.json` that a conversion wrote."
        ) from error
    return plan


def choices_of(plan: Plan) -> Choices:
    """Return the plan's choices, with those that an earlier release made without asking."""
    if plan.choices.reaches_all_layers:
        return plan.choices
    fixed = {
        name: NodeChoice(precision=node.precision, reason="as in the saved plan")
        for name, node in plan.nodes.items()
        if scope_text(name) or node.op_type in RECURRENT
        if node.precision in ("int8_weights", "float32")
        and node.op_type not in ("If", "Loop", "Scan")
    }
    return plan.choices.but(nodes=fixed | plan.choices.nodes)


def plan_fits(plan: Plan, model: ir.Model) -> bool:
    """Tell whether the plan is for this graph, and was not edited into an impossible one."""
    choices, layers, chains = plan.choices, find_layers(model), find_chains(model)
    widths = {tensor: chain.readers[0].input_channels for tensor, chain in chains.items()}
    precisions = {choice.precision for choice in choices.nodes.values()}
    return (
        plan.graph == graph_digest(model, choices)
        and precisions <= {"int8_weights", *FLOAT_PRECISIONS}
        and all(widths.get(name) == len(f) and min(f) > 0 for name, f in choices.equalized.items())
        and all(t in chains and not chains[t].readers[0].is_convolution for t in choices.centered)
        and all(name in layers and not layers[name].is_convolution for name in choices.per_row)
        and find_score_products(model).keys() >= set(choices.integer_scores)
    )
