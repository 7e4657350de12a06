"""Writes a model in fp16, bfloat16 or BFP16, where `precision` asks for a float format."""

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
from quantline.quantize.plan import Choices, NodePlan, Plan, Precision
from quantline.quantize.quantized_graph import QuantizedGraph
from quantline.targets.schema import Target

_PRECISIONS: dict[str, Precision] = {"bf16": "bfloat16", "bfp16": "bfp16", "fp16": "float16"}


def tensors_that_may_overflow(model: ir.Model, number_format: str) -> dict[str, list[int]]:
    """Return the tensors to calibrate. Only fp16 has a range that real data can pass."""
    if number_format != "fp16":
        return {}
    values = [*model.graph.inputs, *(v for node in model.graph for v in node.outputs)]
    return {name_of(v): [] for v in values if v.name and v.type == ir.TensorType(FLOAT)}


def export_float_format(
    prepared: ir.Model, number_format: str, target: Target, choices: Choices, statistics: Statistics
) -> tuple[QuantizedGraph, Exported]:
    """Convert every node that can take the format, and record in a plan which those were."""
    precision, model = _PRECISIONS[number_format], prepared.clone()
    if precision == "bfp16":
        model = with_opset(model, BFP_OPSET)
    excluded = choices.nodes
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
        for node in prepared.graph
    }
    activations = target.activations
    plan = Plan(
        target=target.name,
        activation_dtype=activations.dtype,
        symmetric=activations.symmetric,
        choices=choices,
        nodes=nodes,
        tensors={},
    )
    return QuantizedGraph(prepared, target, plan, {}), Exported(model, {}, {})
