"""verify: runs the written model in stock onnxruntime, beside the float one, and diagnoses it."""

from dataclasses import replace
from functools import cache

from quantline.calibrate.storage import load_statistics
from quantline.graph.io import load_model, output_digest, runnable, runnable_file
from quantline.graph.large import is_large
from quantline.memory import release_memory
from quantline.quantize.equalization.rewrite import equalize
from quantline.quantize.plan import FLOAT_PRECISIONS, INTEGER_PRECISIONS, Choices, Plan
from quantline.quantize.quantizer import Quantizer
from quantline.report.schema import Measurements
from quantline.runtime.framed import Framed
from quantline.runtime.host import cpu_name, saturates
from quantline.runtime.kernels import integer_kernel_names
from quantline.runtime.onnxruntime import QUANTIZED, Session
from quantline.verify.findings import Case, find
from quantline.verify.model_pair import ModelPair
from quantline.verify.nodes import examine
from quantline.verify.recovered_weights import recover_weights
from quantline.verify.remedies import Remedies, Trial
from quantline.workflow.cache import Outcome
from quantline.workflow.choices import effort_of, read_plan
from quantline.workflow.interface import changes_interface
from quantline.workflow.measure import compared, few_samples, measurements, timed, worst_db
from quantline.workflow.quantize import plain_model
from quantline.workflow.request import Job

_UNPACKED = (
    "To save memory, the float model ran without packed weights. That is slower than in "
    "deployment, so the speed-up is too high."
)
_BLAME_BUDGETS = {"fast": 2e10, "default": 1e11, "max": 5e11}


class Verified(Outcome):
    measurements: Measurements


def verify(job: Job) -> Outcome:
    files, samples, config = job.files, job.samples, job.config
    reads = (
        [output_digest(p) for p in (files.original, files.optimized, files.quantized, files.plan)],
        [[s.digest for s in role] for role in (samples.fit, samples.choose, samples.report)],
        config.model_parameters.onnx_model.stat().st_size,
        (cpu_name(), job.target.model_dump(), job.sample_notes),
        config.quantization_parameters.model_dump(include={"exclude", "min_sqnr_db", "plan"}),
    )
    outcome = job.cache.run("verify", reads, (), Verified, lambda: _verify(job))
    job.measurements = outcome.measurements
    return outcome


def written_model(job: Job, threads: int | None = None) -> Session | Framed:
    """It takes the float model's inputs and gives its outputs, even if nodes were peeled."""
    files = job.files
    session = Session(files.quantized, QUANTIZED, threads=threads)
    if changes_interface(job.config):
        return Framed(session, files.input_steps, files.output_steps)
    return session


def _verify(job: Job) -> Verified:
    config, plan, settings = job.config, read_plan(job.files.plan), job.config.model_parameters
    outputs = compared(job, float_model(job), written_model(job))
    written, feed = written_model(job, threads=1), job.workload.feed
    if isinstance(written, Framed):
        feed, written = written.model_feed(feed), written.model
    latency = timed(job, _timed_float(job), written, feed)
    del written
    if is_large(job.model):
        release_memory()

    # Equalized tensors are compared with their equalized float form.
    reference, quantized = (
        equalize(job.model, plan.choices.equalized).model,
        load_model(plain_model(job)),
    )
    pair = ModelPair(
        reference,
        quantized,
        plan,
        job.integer_tensors,
        few_samples(job),
        job.workload.extended_to(reference),
        job.progress,
    )
    weights = {
        name: weight
        for name, weight in (
            recover_weights(reference, quantized) if config.is_integer else {}
        ).items()
        if plan.nodes[name].precision not in FLOAT_PRECISIONS
    }
    if job.is_random:  # its own noise would be blamed on the nodes
        pair, weights = replace(pair, quantized=None), {}
    budget = _BLAME_BUDGETS[effort_of(config)]
    examination = examine(
        pair, weights, _integer_nodes(job, plan), job.absorbed, budget, worst_db(outputs)
    )
    source = job.files.original if settings.output_nodes else settings.onnx_model
    measured = measurements(job, outputs, latency, examination, source).model_copy(
        update={"search": plan.steps}
    )
    if not (config.uses_random_data or job.is_random):
        may_saturate = saturates() and bool(
            job.loaded_weights or not (plan.choices.limit_pairs or plan.choices.unsigned_weights)
        )
        exact = Session(plain_model(job), QUANTIZED, optimize=False) if may_saturate else None
        case = Case(
            pair,
            examination,
            measured,
            job.sample_notes,
            _remedies(job, plan, measured),
            expects_integers=config.is_integer
            and config.quantization_parameters.weight_dtype != "int4",
            host_saturates=saturates(),
            unfused_db=worst_db(compared(job, float_model(job), exact)) if exact else None,
        )
        measured = measured.model_copy(update={"findings": find(case)})
    warnings = [_UNPACKED] * is_large(job.model)
    summary = f"{len(job.samples.report)} samples in onnxruntime"
    return Verified(summary=summary, warnings=warnings, measurements=measured)


def float_model(job: Job) -> Session:
    """A model with trained pairs is simulated exactly, as its fused kernels could saturate."""
    return Session(
        runnable_file(job.files.original), "the float model", optimize=not job.loaded_tensors
    )


def _timed_float(job: Job) -> Session:
    return Session(runnable(job.model), "the float model", threads=1)


def _integer_nodes(job: Job, plan: Plan) -> set[str]:
    """As onnxruntime runs the model, where that is the target's runtime; else as it is written."""
    if not (job.target.runs_in_onnxruntime and job.config.is_integer):
        return {name for name, node in plan.nodes.items() if node.precision in INTEGER_PRECISIONS}
    kernels = integer_kernel_names(job.files.quantized, QUANTIZED)
    return {name for name in plan.nodes if job.integer_weights.get(name, name) in kernels}


def _remedies(job: Job, plan: Plan, measured: Measurements) -> Remedies | None:
    if not job.config.is_integer or job.config.quantization_parameters.plan:
        return None  # the keys that a remedy sets would have no effect
    is_timed, macs = measured.latency.is_target, job.workload.macs

    @cache
    def quantizer() -> Quantizer:
        statistics = load_statistics(job.files.statistics)
        return Quantizer(job.model, statistics, job.target, job.samples.fit, job.progress)

    def attempt(choices: Choices) -> Trial:
        tried, exported = quantizer().build(choices)
        content = runnable(exported.model)
        outputs = compared(job, float_model(job), Session(content, QUANTIZED))
        integer = sum(
            n for name, n in macs.items() if tried.nodes[name].precision in INTEGER_PRECISIONS
        )
        speedup = None
        if is_timed:
            candidate = Session(content, QUANTIZED, threads=1)
            speedup = timed(job, _timed_float(job), candidate, job.workload.feed).speedup
        return Trial(worst_db(outputs), integer / (sum(macs.values()) or 1), speedup)

    speedup = measured.latency.speedup if is_timed else None
    now = Trial(worst_db(measured.outputs), measured.integer_mac_share, speedup)
    return Remedies(job.config, plan.choices, now, attempt, job.node_names)
