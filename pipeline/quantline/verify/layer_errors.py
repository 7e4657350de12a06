"""The error that has built up at each quantized node, measured by running both models."""

import onnx_ir as ir

from quantline.calibrate.probe import Probe
from quantline.data.samples import Sample
from quantline.graph.control_flow import flattened, is_flat
from quantline.graph.editing import is_op, name_of
from quantline.metrics.signal import Energy
from quantline.parallel import ordered_map
from quantline.quantize.grid import dequantize
from quantline.quantize.plan import Plan
from quantline.verify.model_pair import ModelPair


def compare_nodes(pair: ModelPair, quantized_model: ir.Model) -> dict[str, Energy]:
    """Measure the error at each quantized node's result, including all that it inherits.

    Results are read in their integer form where they have one, which leaves the fusions intact.
    """
    float_model, plan, integer_tensors = pair.float_model, pair.plan, pair.integer_tensors
    runtime, progress, samples = pair.evaluator.runtime, pair.evaluator.progress, pair.few_samples
    quantized_model = flattened(quantized_model) if is_flat(float_model) else quantized_model
    present = {*integer_tensors, *(v.name for node in quantized_model.graph for v in node.outputs)}
    scores = set(plan.score_products)  # tokens² values each, too many to hold at once
    watched = {
        name: tensor
        for name, tensor in node_results(float_model, plan).items()
        if tensor in present and name not in scores
    }
    tensors = list(dict.fromkeys(watched.values()))
    inside = {name: integer_tensors.get(name, name) for name in tensors}
    reference, shipped = Probe(runtime, float_model, "the float model", tensors), pair.shipped
    candidate = Probe(
        runtime, quantized_model, shipped.label, inside.values(), is_ours=shipped.is_ours
    )

    def measure(sample: Sample) -> dict[str, Energy]:
        feed = sample.feed()
        expected, actual = reference.tensors(sample, feed), candidate.tensors(sample, feed)
        return {
            name: Energy.between(
                expected[name],
                actual[name] if read == name else dequantize(actual[read], plan.tensors[name]),
            )
            for name, read in inside.items()
            if name in expected and read in actual
        }

    totals: dict[str, Energy] = {}
    for energies in progress.track(ordered_map(measure, samples), len(samples), "comparing layers"):
        totals |= {name: totals.get(name, Energy()) + one for name, one in energies.items()}
    return {node: totals[tensor] for node, tensor in watched.items() if tensor in totals}


def node_results(model: ir.Model, plan: Plan) -> dict[str, str]:
    """Name each quantized node's result, after any bias and fused activation."""
    results: dict[str, str] = {}
    for node in reversed(model.graph):
        planned = plan.nodes[name_of(node)]
        if planned.precision != "float32" and not is_op(node, "If", "Loop", "Scan"):
            readers = node.outputs[0].consumers()
            reader = plan.nodes.get(name_of(readers[0])) if readers else None
            is_fused = reader is not None and reader.fused_into == node.name
            results[name_of(node)] = (
                results[name_of(readers[0])] if is_fused else _first_result(node)
            )
    return results


def _first_result(node: ir.Node) -> str:
    """A recurrent layer may leave its first output out."""
    return next(filter(None, map(name_of, node.outputs)), "")
