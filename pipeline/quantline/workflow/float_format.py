"""calibrate and quantize, where `precision` is a float format. There is nothing to search."""

import onnx_ir as ir

from quantline.calibrate.statistics import Statistics
from quantline.export.float_functions import BFP_OPSET
from quantline.export.float_simulation import round_to_bfloat16, round_to_blocks
from quantline.export.qdq import Exported
from quantline.graph.editing import name_of
from quantline.graph.operands import FLOAT, size_arithmetic
from quantline.graph.retype import retype
from quantline.graph.standardize import with_opset
from quantline.quantize.fp16_overflow import at_risk
from quantline.quantize.plan import NodePlan, Plan, Precision
from quantline.workflow.request import Job

_PRECISIONS: dict[str, Precision] = {"bf16": "bfloat16", "bfp16": "bfp16", "fp16": "float16"}


def tensors_at_stake(job: Job) -> dict[str, list[int]]:
    """Only float16 has a range that real data can pass."""
    if job.config.quantization_parameters.precision != "fp16":
        return {}
    values = [*job.model.graph.inputs, *(v for node in job.model.graph for v in node.outputs)]
    return {name_of(v): [] for v in values if v.name and v.type == ir.TensorType(FLOAT)}


def in_float_format(job: Job, statistics: Statistics) -> tuple[Plan, Exported]:
    precision, model = _PRECISIONS[job.config.quantization_parameters.precision], job.model.clone()
    if precision == "bfp16":
        model = with_opset(model, BFP_OPSET)
    excluded = job.choices.nodes
    reasons = {
        node: excluded[name_of(node)].reason for node in model.graph if node.name in excluded
    }
    reasons = dict.fromkeys(size_arithmetic(model), "it works on sizes") | reasons
    if precision == "float16":
        peaks = {name: max(-seen.low, seen.high) for name, seen in statistics.items()}
        reasons = at_risk(model, peaks) | reasons
        changed = retype(model, FLOAT, ir.DataType.FLOAT16, reasons).changed
    elif precision == "bfloat16":
        changed, _ = round_to_bfloat16(model, "stored", reasons)
    else:
        changed, _ = round_to_blocks(model, reasons)

    why_not, done = (
        {node.name: reason for node, reason in reasons.items()},
        set(map(name_of, changed)),
    )
    nodes = {
        name_of(node): NodePlan(
            op_type=node.op_type, precision=precision, reason="as the config asks"
        )
        if node.name in done
        else NodePlan(
            op_type=node.op_type,
            precision="float32",
            reason=why_not.get(node.name, f"{precision} does not apply to it"),
        )
        for node in job.model.graph
    }
    activations = job.target.activations
    plan = Plan(
        target=job.target.name,
        activation_dtype=activations.dtype,
        symmetric=activations.symmetric,
        choices=job.choices,
        nodes=nodes,
        tensors={},
    )
    return plan, Exported(model, {}, {})
