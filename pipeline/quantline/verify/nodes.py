"""The report's table of nodes, and its worst tensors."""

from dataclasses import dataclass
from itertools import filterfalse

import onnx_ir as ir

from quantline.graph.control_flow import is_entry, is_owner
from quantline.graph.editing import name_of
from quantline.search.fake_quantization import fake_quantizers
from quantline.verify.attribution import NodeError, attribute_error
from quantline.verify.layer_errors import compare_nodes, node_results
from quantline.verify.model_pair import ModelPair
from quantline.verify.results import NodeReport, TensorReport
from quantline.verify.tensors import TensorSample, describe, sample_tensors

_WORST_TENSORS = 6


@dataclass(frozen=True)
class Examination:
    nodes: list[NodeReport]
    tensors: list[TensorReport]
    node_errors: list[NodeError]
    seen: dict[str, TensorSample]
    noise: float  # of which each error is a share


def _is_opaque(node: ir.Node) -> bool:
    kinds = ("Attention", "DeformConv", "If", "Loop", "Scan")
    return not is_owner(node) and (bool(node.domain) or node.op_type in kinds)


def examine(pair: ModelPair, budget: float, sqnr_db: float) -> Examination:
    """Measure each node's inherited error and its own. `sqnr_db` is that of the whole model."""
    model, plan = pair.float_model, pair.plan
    # Only a run of the file shows the work in a body, or in an operator of another domain.
    macs = {name_of(n): pair.work.macs[name_of(n)] for n in model.graph if _is_opaque(n)}
    macs = {name: count for name, count in macs.items() if count} | pair.workload.macs
    errors = compare_nodes(pair, pair.load_quantized()) if pair.load_quantized else {}
    fake_quant = fake_quantizers(model, plan)
    seen = sample_tensors(pair, fake_quant) if fake_quant else {}
    fake_quant = {name: fake_quant[name] for name in fake_quant if name in seen}
    node_errors, is_complete = attribute_error(pair, fake_quant, seen, budget)
    own = {error.node: error for error in node_errors}
    total = sum(error.noise for error in node_errors)
    if not is_complete:  # the nodes that were not measured have their share too
        total = max(total, 10 ** (-sqnr_db / 10))
    results = node_results(model, plan)

    nodes = []
    for node in filterfalse(is_entry, model.graph):
        name, planned = name_of(node), plan.nodes[name_of(node)]
        read = [name_of(node.inputs[position]) for position in planned.inputs]
        tensor = next((t for t in (results.get(name, ""), *read) if t in plan.tensors), None)
        grid = plan.tensors.get(tensor or "")
        watched = seen.get((grid and grid.derived_from) or tensor or "")
        nodes.append(
            NodeReport(
                name=name,
                op_type=planned.op_type,
                precision=planned.precision,
                reason=planned.reason,
                absorbed=list(pair.absorbed.get(name, ())),
                macs=macs.get(name, 0),
                integer_kernel=name in pair.integer_nodes if name in macs else None,
                cosine=errors[name].cosine if name in errors else None,
                sqnr_db=errors[name].sqnr_db if name in errors else None,
                scale=grid.scale if grid else None,
                clipped=watched.clipped if watched else None,
                own_sqnr_db=own[name].sqnr_db if name in own else None,
                own_share=own[name].noise / total if name in own and total else None,
            )
        )
    harm = [
        (noise, t, b.node)
        for b in node_errors
        for t, noise in b.tensor_noise.items()
        if t in plan.tensors
    ]
    worst = sorted(harm, reverse=True)[:_WORST_TENSORS]
    tensors = [describe(t, node, seen[t], plan.tensors[t]) for _, t, node in worst]
    return Examination(nodes, tensors, node_errors, seen, total)
