"""Writes a model in fp16, bfloat16 or BFP16, where `precision` asks for a float format."""

from collections.abc import Iterator

import onnx_ir as ir

from quantline.calibrate.statistics import Statistics
from quantline.export.byte_tensors import cast_bytes_first
from quantline.export.float_functions import BFP_OPSET
from quantline.export.float_simulation import round_to_bfloat16, round_to_blocks
from quantline.export.qdq import Exported
from quantline.graph.control_flow import nodes_by_id
from quantline.graph.editing import activations_of, attribute, is_op, made_by, name_of
from quantline.graph.operands import FLOAT, size_arithmetic
from quantline.graph.retype import retype
from quantline.graph.standardize import with_opset
from quantline.prepare.lowering.opset import lower, lowered
from quantline.quantize.fp16_overflow import at_risk
from quantline.quantize.plan import Choices, NodePlan, Precision
from quantline.quantize.planner import plan_for
from quantline.quantize.quantized_graph import QuantizedGraph
from quantline.targets.schema import Target

_PRECISIONS: dict[str, Precision] = {"bf16": "bfloat16", "bfp16": "bfp16", "fp16": "float16"}


def tensors_that_may_overflow(model: ir.Model, number_format: str) -> dict[str, list[int]]:
    """Return the tensors to calibrate. Only fp16 has a range that real data can pass."""
    if number_format != "fp16":
        return {}
    values = activations_of(model.graph)
    return {name_of(v): [] for v in values if v.name and v.type == ir.TensorType(FLOAT)}


def batch_transposes(model: ir.Model) -> Iterator[ir.Node]:
    """Yield each Transpose that moves the batch axes forward, for a MatMul of unlike ranks.

    A batch_first LSTM ends in one. onnxruntime's MatmulTransposeFusion ends the process on it.
    """
    for node in model.graph.all_nodes():
        for side in (0, 1) if is_op(node, "MatMul") else ():
            if (maker := made_by(node.inputs[side], "Transpose")) and (
                other := node.inputs[1 - side]
            ):
                order = list(attribute(maker, "perm", ()))
                moves_batch = len(order) > 2 and order[:-2] == list(range(1, len(order) - 1))
                if moves_batch and len(other.shape or ()) != len(order):
                    yield maker


def export_float_format(
    prepared: ir.Model, number_format: str, target: Target, choices: Choices, statistics: Statistics
) -> tuple[QuantizedGraph, Exported]:
    """Convert every node that can take the format, and record in a plan which those were."""
    precision, model = _PRECISIONS[number_format], prepared.clone()
    opset = max(target.min_opset, BFP_OPSET * (precision == "bfp16"))
    if precision == "bfp16":  # its functions are written for the model's opset
        model = with_opset(lowered(model, opset), opset)
    reasons = dict.fromkeys(size_arithmetic(model), "it works on sizes")
    reasons |= {n: choices.nodes[name_of(n)].reason for n in model.graph if n.name in choices.nodes}
    if precision == "float16":
        peaks = {name: max(-seen.low, seen.high) for name, seen in statistics.items()}
        reasons = at_risk(model, peaks) | reasons
        reasons |= dict.fromkeys(batch_transposes(model), "onnxruntime crashes on it in float16")
        changed = retype(model, FLOAT, ir.DataType.FLOAT16, reasons).changed
    elif precision == "bfloat16":
        changed, _ = round_to_bfloat16(model, "stored", reasons)
    else:
        changed, _ = round_to_blocks(model, reasons)
    if target.bytes_at_ports_only:
        cast_bytes_first(model)
    lower(model, opset)

    why_not = {node.name: reason for node, reason in reasons.items()}
    done, nodes = set(map(name_of, changed)), {}
    for node_id, node in nodes_by_id(prepared.graph):
        planned = NodePlan(op_type=node.op_type, precision=precision, reason="as the config asks")
        if node.name not in done:
            reason = why_not.get(node.name, f"{precision} does not apply to it")
            planned = planned.but(precision="float32", reason=reason)
        nodes[node_id] = planned
    plan = plan_for(target, choices, nodes, {})
    return QuantizedGraph(prepared, target, plan, {}), Exported(model, {}, {})
