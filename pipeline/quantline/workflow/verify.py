"""The verify stage: runs the written model beside the float one, and explains what it finds."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from quantline.calibrate.workload import affordable
from quantline.export.qdq import OnnxExporter
from quantline.files import digest, file_digest
from quantline.graph.control_flow import unscoped
from quantline.graph.io import load_model, output_digest, runnable
from quantline.graph.large import is_large
from quantline.metrics.evaluator import Candidate, Evaluator
from quantline.metrics.signal import GOOD_DB
from quantline.metrics.tasks.decisions import Decisions
from quantline.metrics.tasks.embedding import Embedding
from quantline.quantize.plan import Choices
from quantline.quantize.quantized_graph import QuantizedGraph
from quantline.quantize.quantizer import Quantizer
from quantline.quantize.saved_plan import read_plan
from quantline.runtime.host import cpu_name
from quantline.search.float_outputs import recall_outputs
from quantline.verify.findings import with_sample_finding
from quantline.verify.model_pair import ModelPair
from quantline.verify.remedies import Remedies, Trial, least_db
from quantline.verify.results import Measurements
from quantline.verify.verifier import Verifier, worst_db
from quantline.workflow.cache import Outcome
from quantline.workflow.calibrate import Calibrated
from quantline.workflow.device import in_own_runtime, installed_compilers, named_in
from quantline.workflow.export import (
    as_shipped,
    float_reference,
    plain_model,
    shipped_feed,
    shipped_model,
)
from quantline.workflow.interface import removed_nodes
from quantline.workflow.prepare import Prepared
from quantline.workflow.quantize import Quantized, open_quantizer
from quantline.workflow.request import Context, Request
from quantline.workflow.spelling import spelled_out
from quantline.workflow.task import TaskFinder
from quantline.workflow.work import work_of

_UNPACKED = (
    "To save memory, the float model ran without packed weights. That is slower than in "
    "deployment, so the speed-up is too high."
)
# For tracing the error of a model that is not `good` to nodes, and as much again for remedies.
_MACS = {"fast": 2e10, "default": 1e11, "max": 5e11}


class _Record(Outcome):
    measurements: Measurements
    advice: str | None  # a hash of the keys that its findings depend on, if the model falls short


def verify(
    context: Context,
    request: Request,
    finder: TaskFinder,
    prepared: Prepared,
    calibrated: Calibrated,
    quantized: Quantized,
) -> tuple[Measurements, Outcome]:
    files, samples, config = request.files, prepared.samples, request.config
    has_findings = not (config.uses_random_data or prepared.is_random)

    def advice(measured: Measurements) -> str | None:
        if worst_db(measured.outputs) >= max(GOOD_DB, least_db(config)):
            return None
        keys = {"exclude", "min_sqnr_db", "plan"}
        return digest(config.quantization_parameters.model_dump(include=keys), config.budgets)

    def compute() -> _Record:
        decisions = finder.task.for_calibration_samples if has_findings else None
        verifier = _verifier(context, request, prepared, quantized, decisions)
        budget = _MACS[prepared.effort]
        if isinstance(decisions, Embedding) and samples.held_out:  # they only serve as neighbours
            with calibrated.memo() as memo:
                recall_outputs(memo, verifier.pair.evaluator, [*samples.choose, *samples.fit])
        measured, examination = verifier.measure(budget)
        if not isinstance(verifier.pair.shipped.load(), Path):
            measured = verifier.beside_standard_file(measured)
        with ExitStack() as stack:
            opening = open_quantizer(context, request, prepared, calibrated)
            quantizer = cache(lambda: stack.enter_context(opening))
            if has_findings:
                remedies = _remedies(request, verifier, quantizer, measured, budget)
                measured = verifier.explain(measured, examination, remedies)
        summary = f"{len(samples.report)} samples in {measured.latency.runtime}"
        warnings, measured = [_UNPACKED] * is_large(prepared.model), spelled_out(measured)
        return _Record(
            summary=summary, warnings=warnings, measurements=measured, advice=advice(measured)
        )

    vocabulary, plan = config.evaluation_parameters.vocabulary, read_plan(files.plan)
    reads = (
        [output_digest(path) for path in (files.original, prepared.path, files.quantized)],
        plan.model_dump_json(exclude={"job", "steps", "candidates_seen"}),
        [[s.digest for s in role] for role in (samples.fit, samples.choose, samples.report)],
        config.model_parameters.onnx_model.stat().st_size,
        (cpu_name(), request.target.model_dump(), request.backend, installed_compilers()),
        (finder.key_without_budgets, vocabulary and file_digest(vocabulary)),
    )
    done = context.cache.run(
        "verify", reads, (), _Record, compute, lambda old: old.advice == advice(old.measurements)
    )
    measured = done.measurements.model_copy(update={"search": plan.steps})
    return with_sample_finding(measured, calibrated.sample_notes if has_findings else ()), done


def _verifier(
    context: Context,
    request: Request,
    prepared: Prepared,
    quantized: Quantized,
    decisions: Decisions[Any] | None,
) -> Verifier:
    config, files, graph = request.config, request.files, quantized.graph()
    reference, settings = float_reference(request), config.model_parameters
    shipped = shipped_model(request, prepared)
    shipped, refusal = in_own_runtime(request, shipped, graph.model, prepared.workload.feed)
    integer_nodes = _integer_nodes(request, shipped, graph, quantized)
    pair = ModelPair(
        evaluator=Evaluator(
            request.runtime, reference, context.progress, 0 if is_large(graph.model) else 2
        ),
        shipped=shipped,
        path=files.quantized,
        float_path=files.original if settings.output_nodes else settings.onnx_model,
        expects_integers=config.is_integer and config.value("weight_dtype") != "int4",
        inputs=prepared.data.inputs,
        samples=prepared.samples,
        workload=prepared.workload.extended_to(graph.model),
        float_model=graph.model,
        plan=graph.plan,
        # A random model's own noise would be blamed on its nodes.
        weights={} if prepared.is_random else graph.weights,
        recurrent={} if prepared.is_random else graph.recurrent,
        load_quantized=None if prepared.is_random else lambda: load_model(plain_model(request)),
        integer_nodes=integer_nodes,
        work=work_of(
            request, load_model(files.quantized), shipped_feed(request, prepared), integer_nodes
        ),
        is_ours=True,
        integer_tensors=quantized.integer_tensors,
        decisions=decisions,
        absorbed=prepared.absorbed,
        removed=removed_nodes(config, prepared.model),
    )
    if config.imports_qat:  # the user's file is no float model, so it is timed without its pairs
        reference = Candidate(lambda: prepared.model, reference.label)
    return Verifier(pair, config, request.target, reference, refusal)


def _integer_nodes(
    request: Request, shipped: Candidate, graph: QuantizedGraph, quantized: Quantized
) -> set[str]:
    """Ask the runtime, where it is the target's own. Otherwise go by the plan."""
    plan, is_own = graph.plan, shipped.runtime or request.target.runs_in_onnxruntime
    if not (is_own and request.config.is_integer):
        return plan.integer_nodes
    runtime = shipped.runtime or request.runtime
    kernels = runtime.integer_kernels(shipped.load(), "the quantized model")
    if shipped.runtime:
        return named_in(kernels, graph.model) & plan.integer_nodes
    weights = quantized.integer_weights
    return {name for name in plan.nodes if weights.get(name, unscoped(name)) in kernels}


def _remedies(
    request: Request,
    verifier: Verifier,
    quantizer: Callable[[], Quantizer],
    measured: Measurements,
    budget: float,
) -> Remedies | None:
    if not request.config.is_integer or request.saved_plan:
        return None  # the keys that a remedy sets would have no effect
    is_timed, exporter, pair = measured.latency.is_target, OnnxExporter(), verifier.pair

    def attempt(choices: Choices) -> Trial:
        graph = quantizer().build(choices)
        model, integer_nodes = exporter.export(graph).model, graph.plan.integer_nodes
        content = runnable(as_shipped(request, model))
        candidate = Candidate(lambda: content, is_ours=True, runtime=verifier.pair.shipped.runtime)
        return Trial(
            worst_db(verifier.outputs(candidate)),
            lambda: work_of(request, model, pair.workload.feed, integer_nodes).integer_share,
            (lambda: verifier.latency(candidate).speedup) if is_timed else None,
        )

    speedup = (lambda: measured.latency.speedup) if is_timed else None
    now = Trial(worst_db(measured.outputs), lambda: measured.integer_mac_share, speedup)
    attempts = affordable(budget, pair.workload.total * len(pair.samples.report), 1)
    return Remedies(
        request.config,
        pair.plan.choices,
        now,
        attempt,
        request.node_names,
        attempts,
        allows_float=not request.target.integer_only,
        has_16_bits="int16" in request.target.activations.types,
    )
