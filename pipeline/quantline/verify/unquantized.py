"""The finding that a model is nearly all as it was, with the cause."""

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from quantline.errors import first_and_more
from quantline.graph.editing import constant, is_op, name_of
from quantline.quantize.plan import INTEGER_PRECISIONS
from quantline.verify.results import Finding, NodeReport
from quantline.verify.work import Work, weights_held

_NEARLY_NOTHING = 0.1  # of the work and of the weights


def nearly_nothing(
    work: Work, nodes: Sequence[NodeReport], model: ir.Model | None
) -> list[Finding]:
    """`model` has the `nodes`, if their reasons are ours."""
    narrow = work.weight_share(16)
    is_counted_integer = not work.uncounted and work.counted_share >= _NEARLY_NOTHING
    if is_counted_integer or (narrow or 0) >= _NEARLY_NOTHING:
        return []
    names: list[str] = []
    if not (work.macs.total() or work.weights):
        if any(node.precision != "float32" for node in nodes):
            return []
        cause = "The model has no convolution, matrix product or table of weights."
    elif model is None:
        cause = "The file's weights and products are float. Check that it is the quantized one."
    else:
        cause, names = _cause(nodes, model, by_work=not work.uncounted)
    return [
        Finding(
            kind="not_quantized", title="Nearly nothing was quantized", detail=cause, nodes=names
        )
    ]


def why_in_float(node: NodeReport, source: ir.Node) -> str:
    if source.domain:
        return f"Quantline cannot quantize the operator {source.domain}.{source.op_type}"
    if node.precision in INTEGER_PRECISIONS:
        return "the runtime has no integer kernel for that form"
    if is_op(source, "Conv", "Gemm", "MatMul") and all(
        constant(factor) is None for factor in source.inputs[:2]
    ):
        return f"it has no constant weight, and {node.reason}"
    return node.reason


def _cause(nodes: Sequence[NodeReport], model: ir.Model, by_work: bool) -> tuple[str, list[str]]:
    """Name the reason that keeps the most work in float, or else the most weights."""
    sources = {name_of(node): node for node in model.graph}
    floats = [node for node in nodes if not node.integer_kernel]
    held, sizes = "work is", {node.name: node.macs for node in floats}
    if not (by_work and any(sizes.values())):
        held = "weights are"
        sizes = {n.name: weights_held(sources[n.name]) for n in floats if n.precision == "float32"}
    by_reason: dict[str, Counter[str]] = {}
    for node in floats:
        if size := sizes.get(node.name):
            reason = why_in_float(node, sources[node.name])
            by_reason.setdefault(reason, Counter())[node.name] = size
    if not by_reason:
        return "Its weights are read by no node that could be quantized.", []
    reason = max(by_reason, key=lambda one: by_reason[one].total())
    names = [name for name, _ in by_reason[reason].most_common()]
    share = by_reason[reason].total() / sum(sizes.values())
    return f"{share:.0%} of the float {held} in {first_and_more(names)}: {reason}.", names
