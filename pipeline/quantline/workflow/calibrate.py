"""The calibrate stage: collects statistics of the tensors that will be quantized."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from quantline.calibrate.collect import collect
from quantline.calibrate.normalization import normalization_warnings
from quantline.calibrate.statistics import Statistics
from quantline.calibrate.storage import load_statistics, save_statistics
from quantline.data.dump import dump_samples
from quantline.export.float_formats import tensors_that_may_overflow
from quantline.graph.editing import name_of
from quantline.graph.io import load_model, output_digest
from quantline.quantize.plan import Choices
from quantline.quantize.planner import tensors_to_observe
from quantline.runtime.host import has_cuda
from quantline.runtime.registry import get_runtime
from quantline.workflow.cache import Outcome
from quantline.workflow.choices import initial_choices
from quantline.workflow.prepare import Prepared
from quantline.workflow.request import Context, Request


@dataclass(frozen=True)
class Calibrated:
    choices: Choices  # before any search; they say which tensors were observed
    path: Path
    sample_notes: Sequence[str]  # what is wrong with the samples, as far as is known by now

    def statistics(self) -> Statistics:
        return load_statistics(self.path)


class _Record(Outcome):
    sample_notes: list[str]


def calibrate(context: Context, request: Request, prepared: Prepared) -> tuple[Calibrated, Outcome]:
    config, files, samples = request.config, request.files, prepared.samples.fit
    choices, warnings = initial_choices(request, prepared)
    if config.model_parameters.debug_mode:
        dump_samples(samples, files.fed_samples)
    if config.is_integer:
        tensors = tensors_to_observe(prepared.model, request.target, choices)
    else:
        tensors = tensors_that_may_overflow(
            prepared.model, config.quantization_parameters.precision
        )
    device = config.calibration_parameters.calibration_device
    reads = (output_digest(files.optimized), tensors, [s.digest for s in samples], device)
    compute = partial(_calibrate, context, request, prepared, tensors)
    done = context.cache.run("calibrate", reads, [files.statistics], _Record, compute)
    notes = (*prepared.data.sample_notes, *done.sample_notes)
    outcome = done.model_copy(update={"warnings": warnings + done.warnings})
    return Calibrated(choices, files.statistics, notes), outcome


def _calibrate(
    context: Context, request: Request, prepared: Prepared, tensors: Mapping[str, list[int]]
) -> _Record:
    config, runtime, samples = request.config, request.runtime, prepared.samples.fit
    wants_cuda = config.calibration_parameters.calibration_device == "cuda"
    if on_cuda := wants_cuda and has_cuda():
        runtime = get_runtime(config.model_parameters.custom_op_library, cuda=True)
    statistics = collect(runtime, prepared.model, tensors, samples, context.progress)
    save_statistics(statistics, request.files.statistics)
    warnings = [
        f"The result of {node.name} held NaN or infinity, which its range leaves out."
        for node in prepared.model.graph
        for output in node.outputs
        if name_of(output) in statistics and statistics[name_of(output)].not_finite
    ]
    if wants_cuda and not on_cuda:
        warnings.append(
            "Calibration fell back to the CPU, as onnxruntime's CUDA provider did not start. It "
            "needs onnxruntime-gpu in place of onnxruntime, CUDA, cuDNN and an NVIDIA GPU."
        )
    notes = []
    if not config.uses_random_data:
        original = load_model(request.files.original)
        notes = list(normalization_warnings(request.runtime, original, samples[:4]))
    summary = f"{len(statistics)} tensors over {len(samples)} samples" + ", on CUDA" * on_cuda
    return _Record(summary=summary, warnings=warnings + notes, sample_notes=notes)
