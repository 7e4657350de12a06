"""verify: runs the written model in stock onnxruntime, beside the float one."""

import math

from quantline.analysis.compare import compare_nodes, compare_outputs
from quantline.analysis.slices import OutputError
from quantline.files import file_digest
from quantline.graph.io import load_model, model_bytes
from quantline.quantize.equalize import equalize
from quantline.quantize.plan import Plan
from quantline.report.schema import (
    Latency,
    Measurements,
    NodeReport,
    OutputReport,
    SampleCounts,
    Sizes,
    SliceReport,
)
from quantline.runtime.host import cpu_name
from quantline.runtime.kernels import integer_kernel_names
from quantline.runtime.session import QUANTIZED, Session
from quantline.runtime.timing import median_latencies
from quantline.stages.cache import Outcome
from quantline.stages.choices import read_plan
from quantline.stages.job import Job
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
        cpu_name(),
    )
    outcome = job.cache.run("verify", reads, (), Verified, lambda: _verify(job))
    job.measurements = outcome.measurements
    return outcome


def _verify(job: Job) -> Verified:
    files, samples = job.files, job.samples
    errors = compare_outputs(
        Session(files.original, "the float model"),
        Session(files.quantized, QUANTIZED),
        samples.report,
        job.progress,
    )
    plan = read_plan(files.plan)
    nodes = _nodes(job, plan)
    total_macs = sum(node.macs for node in nodes)
    float_bytes = model_bytes(job.config.model_parameters.onnx_model)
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
    quantized = load_model(job.files.quantized)
    errors = compare_nodes(reference, quantized, plan, job.integer_tensors, samples, job.progress)
    macs = job.workload.macs
    kernels = integer_kernel_names(job.files.quantized, QUANTIZED)
    return [
        NodeReport(
            name=name,
            op_type=node.op_type,
            precision=node.precision,
            reason=node.reason,
            absorbed=job.absorbed.get(name, []),
            macs=macs.get(name, 0),
            integer_kernel=job.integer_weights.get(name, name) in kernels if name in macs else None,
            cosine=errors[name].cosine if name in errors else None,
            sqnr_db=errors[name].sqnr_db if name in errors else None,
        )
        for name, node in plan.nodes.items()
    ]


def _latency(job: Job) -> Latency:
    sessions = [
        Session(job.files.optimized, "the float model", threads=1),
        Session(job.files.quantized, QUANTIZED, threads=1),
    ]
    float_ms, quantized_ms = median_latencies(sessions, job.workload.feed)
    return Latency(
        float_ms=float_ms,
        quantized_ms=quantized_ms,
        speedup=float_ms / quantized_ms,
        threads=1,
        cpu=cpu_name(),
    )
