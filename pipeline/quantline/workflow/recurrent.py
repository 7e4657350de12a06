"""Says why a recurrent layer computes in float. Placement cannot, as the search decides it."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from quantline.graph.recurrent import Recurrent, find_recurrent
from quantline.quantize.plan import Choices, NodePlan, Step
from quantline.search.recurrent import outcome_for
from quantline.workflow.request import Request


def obstacle(request: Request, layer: Recurrent) -> str | None:
    """Return what rules integers out, however fast they would be."""
    target, op_type = request.target, layer.node.op_type
    rule = target.layers.get(op_type)
    if not (rule and rule.dynamic):
        return f"{target.name} has no integer kernel for {op_type}"
    if not layer.has_integer_form:
        return f"{target.name} has no integer kernel for {op_type} of this form"
    if op_type == "LSTM" and not request.has_own_operators:
        return "only a folder that is compiled for onnxruntime has an integer LSTM"
    if not request.aim.allows_dynamic:
        return f"an integer {op_type} finds its ranges at run time, and quant_type is static"
    return None


def with_causes(
    request: Request,
    model: ir.Model,
    nodes: Mapping[str, NodePlan],
    choices: Choices,
    steps: Sequence[Step] = (),
) -> dict[str, NodePlan]:
    """Return the nodes, with its cause for each recurrent layer that has only 8-bit weights."""
    explained, target = dict(nodes), request.target
    lack = "no search timed them" if target.runs_here else f"{target.name} cannot be timed here"
    untimed = f"integers are taken only where they are faster, and {lack}"
    for name, layer in find_recurrent(model).items():
        if nodes[name].precision == "int8_weights" and name not in choices.nodes:
            op_type = layer.node.op_type
            cause = obstacle(request, layer) or outcome_for(op_type, steps)
            if not cause and name in choices.forced:
                cause = f"{target.name} has no 16-bit kernel for {op_type}"
            explained[name] = nodes[name].but(reason=cause or untimed)
    return explained
