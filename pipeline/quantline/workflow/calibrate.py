"""calibrate: statistics of the tensors that will be quantized."""

from collections.abc import Mapping

from quantline.calibrate.collect import collect
from quantline.calibrate.normalization import normalization_warnings
from quantline.calibrate.storage import save_statistics
from quantline.data.dump import dump_samples
from quantline.graph.editing import name_of
from quantline.graph.io import load_model, output_digest
from quantline.quantize.planner import tensors_to_observe
from quantline.runtime.host import has_cuda
from quantline.search.thresholds import thinned
from quantline.workflow.cache import Outcome
from quantline.workflow.choices import effort_of, initial_choices
from quantline.workflow.float_format import tensors_at_stake
from quantline.workflow.request import Job


class Calibrated(Outcome):
    sample_notes: list[str]


def calibrate(job: Job) -> Outcome:
    job.choices = initial_choices(job)
    if effort_of(job.config) == "fast":
        job.samples = thinned(job.samples, job.workload.total)
    if job.config.model_parameters.debug_mode:
        dump_samples(job.samples.fit, job.files.fed_samples)
    if job.config.is_integer:
        tensors = tensors_to_observe(job.model, job.target, job.choices)
    else:
        tensors = tensors_at_stake(job)
    device = job.config.calibration_parameters.calibration_device
    reads = (
        output_digest(job.files.optimized),
        tensors,
        [s.digest for s in job.samples.fit],
        device,
    )
    writes = (job.files.statistics,)
    outcome = job.cache.run(
        "calibrate", reads, writes, Calibrated, lambda: _calibrate(job, tensors)
    )
    job.sample_notes += outcome.sample_notes
    return outcome


def _calibrate(job: Job, tensors: Mapping[str, list[int]]) -> Calibrated:
    wants_cuda = job.config.calibration_parameters.calibration_device == "cuda"
    on_cuda = wants_cuda and has_cuda()
    statistics = collect(job.model, tensors, job.samples.fit, job.progress, on_cuda)
    save_statistics(statistics, job.files.statistics)
    warnings = [
        f"The result of {node.name} held NaN or infinity, which its range leaves out."
        for node in job.model.graph
        for output in node.outputs
        if name_of(output) in statistics and statistics[name_of(output)].not_finite
    ]
    if wants_cuda and not on_cuda:
        warnings.append(
            "Calibration fell back to the CPU, as onnxruntime's CUDA provider did not start. It "
            "needs onnxruntime-gpu in place of onnxruntime, CUDA, cuDNN and an NVIDIA GPU."
        )
    notes = []
    if not job.config.uses_random_data:
        notes = list(normalization_warnings(load_model(job.files.original), job.samples.fit[:4]))
    summary = (
        f"{len(statistics)} tensors over {len(job.samples.fit)} samples" + ", on CUDA" * on_cuda
    )
    return Calibrated(summary=summary, warnings=warnings + notes, sample_notes=notes)
