"""The measurements that `verify` takes of a quantized model, whoever wrote it."""

import math
from collections.abc import Sequence
from pathlib import Path

from quantline.data.samples import Sample
from quantline.graph.io import model_bytes, open_model
from quantline.metrics.outputs import compare_outputs
from quantline.metrics.selections import find_selections
from quantline.metrics.signal import sqnr_interval
from quantline.metrics.slices import OutputError
from quantline.report.schema import (
    Latency,
    Measurements,
    OutputReport,
    SampleCounts,
    Sizes,
    SliceReport,
)
from quantline.runtime.host import cpu_name
from quantline.runtime.onnxruntime import Runner
from quantline.runtime.timing import median_latencies
from quantline.search.thresholds import affordable
from quantline.signature import Feed
from quantline.targets.conformance import violations
from quantline.verify.nodes import Examination
from quantline.verify.ports import ports, thumbnails
from quantline.workflow.interface import changes_interface
from quantline.workflow.request import Job

_NODE_BUDGET = 1e10  # an inner tensor has thousands of values, so few samples settle its error


def few_samples(job: Job) -> Sequence[Sample]:
    return job.samples.report[: min(affordable(_NODE_BUDGET, job.workload.total, 2), 8)]


def compared(job: Job, reference: Runner, candidate: Runner) -> list[OutputReport]:
    return list(
        map(
            _output,
            compare_outputs(
                reference, candidate, job.samples.report, job.progress, find_selections(job.model)
            ),
        )
    )


def worst_db(outputs: Sequence[OutputReport]) -> float:
    return min(output.worst_slice.sqnr_db for output in outputs if output.judged)


def timed(job: Job, float_model: Runner, quantized: Runner, feed: Feed) -> Latency:
    """Both runners have one thread. `feed` is the quantized one's."""
    float_ms, quantized_ms = median_latencies([(float_model, job.workload.feed), (quantized, feed)])
    return Latency(
        float_ms=float_ms,
        quantized_ms=quantized_ms,
        speedup=float_ms / quantized_ms,
        threads=1,
        cpu=cpu_name(),
        is_target=job.target.runs_here,
    )


def measurements(
    job: Job,
    outputs: list[OutputReport],
    latency: Latency,
    examination: Examination,
    float_path: Path,
) -> Measurements:
    path, samples, nodes = job.files.quantized, job.samples, examination.nodes
    float_bytes, quantized_bytes = model_bytes(float_path), model_bytes(path)
    inputs, results = ports(path, job.inputs, changes_interface(job.config))
    total_macs = sum(node.macs for node in nodes) or 1
    return Measurements(
        outputs=outputs,
        integer_mac_share=sum(node.macs for node in nodes if node.integer_kernel) / total_macs,
        sizes=Sizes(
            float_bytes=float_bytes,
            quantized_bytes=quantized_bytes,
            ratio=quantized_bytes / float_bytes,
        ),
        latency=latency,
        samples=SampleCounts(
            total=samples.total,
            fit=len(samples.fit),
            choose=len(samples.choose),
            report=len(samples.report),
            held_out=samples.held_out,
        ),
        violations=violations(open_model(path), job.target),
        search=[],
        nodes=nodes,
        tensors=examination.tensors,
        thumbnails=[]
        if job.config.uses_random_data
        else list(thumbnails(job.inputs, samples.fit or samples.report)),
        model_inputs=inputs,
        model_outputs=results,
    )


def _output(error: OutputError) -> OutputReport:
    worst = error.worst()
    return OutputReport(
        name=error.name,
        cosine=error.total.cosine,
        sqnr_db=error.total.sqnr_db,
        sqnr_interval_db=sqnr_interval(error.by_sample),
        compared=bool(error.total.signal or error.total.noise),
        judged=error.judged,
        finite=math.isfinite(error.total.candidate),
        worst_slice=SliceReport(
            name=worst.label, cosine=worst.energy.cosine, sqnr_db=worst.energy.sqnr_db
        ),
    )
