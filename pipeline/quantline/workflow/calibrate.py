"""The calibrate stage: collects statistics of the tensors that will be quantized."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from quantline.calibrate.collect import collect
from quantline.calibrate.hessian import (
    Hessian,
    HessianSampler,
    are_saved,
    load_hessian,
    save_hessians,
)
from quantline.calibrate.normalization import normalization_warnings
from quantline.calibrate.statistics import Statistics
from quantline.calibrate.storage import load_statistics, save_statistics
from quantline.data.dump import dump_samples
from quantline.export.float_formats import tensors_that_may_overflow
from quantline.files import digest
from quantline.graph.control_flow import unreached_bodies
from quantline.graph.editing import name_of
from quantline.graph.io import load_model, output_digest
from quantline.graph.layers import find_layers
from quantline.memo import Memo, open_memo
from quantline.quantize.plan import Choices
from quantline.quantize.planner import tensors_to_observe
from quantline.quantize.rounding import Hessians
from quantline.quantize.twins import find_twins, with_joint_statistics
from quantline.runtime.host import cpu_name, has_cuda
from quantline.runtime.registry import get_runtime
from quantline.workflow.cache import Outcome
from quantline.workflow.choices import initial_choices, require_integers, without_ranges
from quantline.workflow.prepare import Prepared
from quantline.workflow.request import Context, Request
from quantline.workflow.tflite import require_writable


@dataclass(frozen=True)
class Calibrated:
    choices: Choices  # before any search; they say which tensors were observed
    path: Path
    memo: Callable[[], AbstractContextManager[Memo]]  # of all that was measured on these samples
    hessians: Hessians
    sample_notes: Sequence[str]  # what is wrong with the samples, as far as is known by now

    def statistics(self) -> Statistics:
        return load_statistics(self.path)


class _Record(Outcome):
    sample_notes: list[str]
    unreached: list[str]  # the nodes of the bodies that no sample has run


def calibrate(context: Context, request: Request, prepared: Prepared) -> tuple[Calibrated, Outcome]:
    config, files, samples = request.config, request.files, prepared.samples.fit
    choices, warnings = initial_choices(request, prepared)
    require_writable(request, prepared)
    require_integers(request, prepared, choices)
    if config.model_parameters.debug_mode:
        dump_samples(samples, files.fed_samples, files.fed_index)
    if config.is_integer:
        tensors = tensors_to_observe(prepared.model, request.target, choices)
    else:
        tensors = tensors_that_may_overflow(
            prepared.model, config.quantization_parameters.precision
        )
    device = config.calibration_parameters.calibration_device
    reads = (output_digest(prepared.path), tensors, [s.digest for s in samples], device)
    key = digest(context.cache.environment(), reads)

    def observe(with_hessians: bool) -> Statistics:
        return _observe(context, request, prepared, tensors, key if with_hessians else None)

    def hessians() -> Callable[[str], Hessian]:
        if not are_saved(files.hessians, key):
            observe(with_hessians=True)
        return partial(load_hessian, files.hessians)

    def compute() -> _Record:
        for path in (files.hessians, files.memo):
            path.unlink(missing_ok=True)
        searches = config.searches and prepared.effort != "fast" and not request.saved_plan
        return _calibrate(request, prepared, tensors, observe(searches or choices.compensate))

    done = context.cache.run("calibrate", reads, [files.statistics], _Record, compute)
    choices = without_ranges(choices, prepared, done.unreached)
    notes = (*prepared.data.sample_notes, *done.sample_notes)
    outcome = done.model_copy(update={"warnings": warnings + done.warnings})
    memo = partial(open_memo, files.memo, digest(key, request.target.model_dump(), cpu_name()))
    return Calibrated(choices, files.statistics, memo, hessians, notes), outcome


def _observe(
    context: Context,
    request: Request,
    prepared: Prepared,
    tensors: Mapping[str, list[int]],
    hessians_key: str | None,
) -> Statistics:
    """Run the samples once. With a key, that pass also saves the Hessians for GPTQ."""
    config, runtime, samples = request.config, request.runtime, prepared.samples.fit
    if config.calibration_parameters.calibration_device == "cuda" and has_cuda():
        runtime = get_runtime(config.model_parameters.custom_op_library, cuda=True)
    layers = find_layers(prepared.model)
    sampler = HessianSampler(layers, samples) if hessians_key else None
    statistics = collect(runtime, prepared.model, tensors, samples, context.progress, sampler)
    if sampler and hessians_key:
        save_hessians(sampler.finish(), request.files.hessians, hessians_key)
    return with_joint_statistics(statistics, find_twins(layers))


def _calibrate(
    request: Request, prepared: Prepared, wanted: Collection[str], statistics: Statistics
) -> _Record:
    config, samples = request.config, prepared.samples.fit
    wants_cuda = config.calibration_parameters.calibration_device == "cuda"
    on_cuda = wants_cuda and has_cuda()
    save_statistics(statistics, request.files.statistics)
    odd = [
        name_of(node)
        for node in prepared.model.graph
        if any(v.name in statistics and statistics[name_of(v)].not_finite for v in node.outputs)
    ]
    others = f", and so did those of {len(odd) - 1} more node(s)" * (len(odd) > 1)
    warnings = [
        f"The result of {name} held NaN or infinity, which its range leaves out{others}."
        for name in odd[:1]
    ]
    if wants_cuda and not on_cuda:
        warnings.append(
            "Calibration fell back to the CPU, as onnxruntime's CUDA provider did not start. It "
            "needs onnxruntime-gpu in place of onnxruntime, CUDA, cuDNN and an NVIDIA GPU."
        )
    bodies = unreached_bodies(prepared.model, set(wanted) - statistics.keys())
    warnings += [
        f"No sample reaches {body}, so it computes in float, with 8-bit weights, and nothing has "
        "checked it. If your application reaches it, add samples that do."
        for body in bodies
    ]
    notes = []
    if not config.uses_random_data and request.files.stem.stat().st_size:
        stem = load_model(request.files.stem)
        notes = list(normalization_warnings(request.runtime, stem, samples[:4]))
    summary = f"{len(statistics)} tensors over {len(samples)} samples" + ", on CUDA" * on_cuda
    unreached = [name for names in bodies.values() for name in names]
    return _Record(
        summary=summary, warnings=warnings + notes, sample_notes=notes, unreached=unreached
    )
