"""Running two models on the same samples."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from quantline.data.samples import Sample
from quantline.graph.editing import is_op, name_of
from quantline.graph.io import runnable
from quantline.metrics.selections import paired
from quantline.metrics.signal import Energy, holds_labels
from quantline.metrics.slices import OutputError
from quantline.parallel import ordered_map
from quantline.progress import Progress
from quantline.quantize.grid import dequantize
from quantline.quantize.plan import Plan
from quantline.runtime.onnxruntime import QUANTIZED, Runner, Session
from quantline.signature import Array


def is_numeric(output: object) -> bool:
    return isinstance(output, np.ndarray) and output.dtype.kind in "biuf"


def judged_outputs(outputs: Mapping[str, Array]) -> list[str]:
    """Labels flip on near ties, so they count only in a model that gives nothing else."""
    numeric = [name for name, output in outputs.items() if is_numeric(output)]
    return [name for name in numeric if not holds_labels(outputs[name])] or numeric


def compare_outputs(
    reference: Runner,
    candidate: Runner,
    samples: Sequence[Sample],
    progress: Progress,
    selections: Sequence[Sequence[str]] = (),
) -> list[OutputError]:
    """The error of each numeric output. `selections` are those of `find_selections`."""

    def run_both(sample: Sample) -> tuple[dict[str, Array], dict[str, Array]]:
        feed = sample.feed()
        expected = reference.run(feed)
        return paired(expected, candidate.run(feed), selections)

    errors: dict[str, OutputError] = {}
    results = progress.track(ordered_map(run_both, samples), len(samples), "comparing outputs")
    for expected, actual in results:
        judged = judged_outputs(expected)
        for name, output in expected.items():
            if is_numeric(output):
                errors.setdefault(name, OutputError(name, name in judged)).add(output, actual[name])
    return list(errors.values())


def compare_nodes(
    float_model: ir.Model,
    quantized_model: ir.Model,
    plan: Plan,
    integer_tensors: Mapping[str, str],
    samples: Sequence[Sample],
    progress: Progress,
) -> dict[str, Energy]:
    """The error at each quantized node's result, including all that it inherits.

    Results are read in their integer form where they have one, which leaves the fusions intact.
    """
    present = {*integer_tensors, *(v.name for node in quantized_model.graph for v in node.outputs)}
    scores = set(plan.score_products)  # tokens² values each, too many to hold at once
    watched = {
        name: tensor
        for name, tensor in node_results(float_model, plan).items()
        if tensor in present and name not in scores
    }
    tensors = list(dict.fromkeys(watched.values()))
    inside = {name: integer_tensors.get(name, name) for name in tensors}
    reference = Session(runnable(float_model, tensors), "the float model")
    candidate = Session(runnable(quantized_model, inside.values()), QUANTIZED)

    def measure(sample: Sample) -> dict[str, Energy]:
        feed = sample.feed()
        expected, actual = reference.run(feed), candidate.run(feed)
        return {
            name: Energy.between(
                expected[name],
                actual[name] if read == name else dequantize(actual[read], plan.tensors[name]),
            )
            for name, read in inside.items()
        }

    totals = dict.fromkeys(tensors, Energy())
    for energies in progress.track(ordered_map(measure, samples), len(samples), "comparing layers"):
        totals = {name: total + energies[name] for name, total in totals.items()}
    return {node: totals[tensor] for node, tensor in watched.items()}


def node_results(model: ir.Model, plan: Plan) -> dict[str, str]:
    """For each node that is not plain float, its result after any bias and fused activation."""
    results: dict[str, str] = {}
    for node in reversed(model.graph):
        planned = plan.nodes[name_of(node)]
        if planned.precision != "float32" and not is_op(node, "If", "Loop", "Scan"):
            readers = node.outputs[0].consumers()
            reader = plan.nodes.get(name_of(readers[0])) if readers else None
            is_fused = reader is not None and reader.fused_into == node.name
            results[name_of(node)] = (
                results[name_of(readers[0])] if is_fused else name_of(node.outputs[0])
            )
    return results
