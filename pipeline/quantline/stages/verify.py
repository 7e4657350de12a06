"""verify: runs the written model in stock onnxruntime, beside the float one."""

import math

from quantline.analysis.compare import compare_nodes, compare_outputs
from quantline.analysis.slices import OutputError
from quantline.files import file_digest
from quantline.graph.io import load_model, model_bytes
from quantline.quantize.equalize import equalize
from quantline.quantize.plan import INTEGER_PRECISIONS, Plan
from quantline.report.schema import (
    Latency,
    Measurements,
    NodeReport,
    OutputReport,
    SampleCounts,
    Sizes,
    SliceReport,
)
from quantline.runtime.framed import Framed
from quantline.runtime.host import cpu_name
from quantline.runtime.kernels import integer_kernel_names
from quantline.runtime.session import QUANTIZED, Session
from quantline.runtime.timing import median_latencies
from quantline.stages.cache import Outcome
from quantline.stages.choices import read_plan
from quantline.stages.interface import changes_interface
from quantline.stages.job import Job
from quantline.stages.quantize import plain_model
from quantline.targets.conformance import violations
from quantline.tune.effort import affordable

_NODE_BUDGET = 1e10  # an inner tensor has thousands of values, so few samples settle its error


class Verified(Outcome):
    measurements: Measurements


def verify(job: Job) -> Outcome:
    files, samples = job.files, job.samples
    reads = (
        [
            file_digest(path)
            for path in (files.original, files.optimized, files.quantized, files.plan)
        ],
        [
            [sample.digest for sample in role]
            for role in (samples.fit, samples.choose, samples.report)
        ],
        job.config.model_parameters.onnx_model.stat().st_size,
        (cpu_name(), job.target.model_dump()),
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
    files, samples = job.files, job.samples
    errors = compare_outputs(
        # A model with trained pairs is simulated exactly; its fused kernels could saturate.
        Session(files.original, "the float model", optimize=not job.loaded_tensors),
        written_model(job),
        samples.report,
        job.progress,
    )
    plan = read_plan(files.plan)
    nodes = _nodes(job, plan)
    total_macs = sum(node.macs for node in nodes)
    settings = job.config.model_parameters
    float_bytes = model_bytes(files.original if settings.output_nodes else settings.onnx_model)
    quantized_bytes = files.quantized.stat().st_size
    measurements = Measurements(
        outputs=[_output(error) for error in errors],
        integer_mac_share=sum(node.macs for node in nodes if node.integer_kernel)
        / (total_macs or 1),
        sizes=Sizes(
            float_bytes=float_bytes,
            quantized_bytes=quantized_bytes,
            ratio=quantized_bytes / float_bytes,
        ),
        latency=_latency(job),
        samples=SampleCounts(
            total=samples.total,
            fit=len(samples.fit),
            choose=len(samples.choose),
            report=len(samples.report),
            held_out=samples.held_out,
        ),
        violations=violations(load_model(files.quantized), job.target),
        search=plan.steps,
        nodes=nodes,
    )
    return Verified(
        summary=f"{len(samples.report)} samples in onnxruntime", measurements=measurements
    )


def _output(error: OutputError) -> OutputReport:
    worst = error.worst()
    return OutputReport(
        name=error.name,
        cosine=error.total.cosine,
        sqnr_db=error.total.sqnr_db,
        compared=bool(error.total.signal or error.total.noise),
        judged=error.judged,
        finite=math.isfinite(error.total.candidate),
        worst_slice=SliceReport(
            name=worst.label, cosine=worst.energy.cosine, sqnr_db=worst.energy.sqnr_db
        ),
    )


def _nodes(job: Job, plan: Plan) -> list[NodeReport]:
    samples = job.samples.report[: min(affordable(_NODE_BUDGET, job.workload.total, 2), 8)]
    # Equalized tensors are compared with their equalized float form.
    reference = equalize(job.model, plan.choices.equalized).model
    quantized = load_model(plain_model(job))
    errors = compare_nodes(reference, quantized, plan, job.integer_tensors, samples, job.progress)
    macs = job.workload.macs
    integer = _integer_nodes(job, plan)
    return [
        NodeReport(
            name=name,
            op_type=node.op_type,
            precision=node.precision,
            reason=node.reason,
            absorbed=job.absorbed.get(name, []),
            macs=macs.get(name, 0),
            integer_kernel=name in integer if name in macs else None,
            cosine=errors[name].cosine if name in errors else None,
            sqnr_db=errors[name].sqnr_db if name in errors else None,
        )
        for name, node in plan.nodes.items()
    ]


def _integer_nodes(job: Job, plan: Plan) -> set[str]:
    """As onnxruntime runs the model, where that is the target's runtime; else as it is written."""
    if not (job.target.runs_in_onnxruntime and job.config.is_integer):
        return {name for name, node in plan.nodes.items() if node.precision in INTEGER_PRECISIONS}
    kernels = integer_kernel_names(job.files.quantized, QUANTIZED)
    return {name for name in plan.nodes if job.integer_weights.get(name, name) in kernels}


def _latency(job: Job) -> Latency:
    feed, written = job.workload.feed, written_model(job, threads=1)
    own = (
        (written.model, written.model_feed(feed))
        if isinstance(written, Framed)
        else (written, feed)
    )
    float_model = Session(job.files.optimized, "the float model", threads=1)
    float_ms, quantized_ms = median_latencies([(float_model, feed), own])
    return Latency(
        float_ms=float_ms,
        quantized_ms=quantized_ms,
        speedup=float_ms / quantized_ms,
        threads=1,
        cpu=cpu_name(),
        is_target=job.target.runs_here,
    )
