"""Runs the shipped file in the target's own runtime, wherever this machine can."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
import onnx_ir as ir

from quantline.errors import QuantlineError, RuntimeRefusal
from quantline.files import shown
from quantline.graph.editing import name_of
from quantline.graph.large import is_large
from quantline.graph.layers import find_layers
from quantline.metrics.evaluator import Candidate, Evaluator
from quantline.report.folder_text import recorded_speed_text
from quantline.runtime.compilers.base import NotRunnableHere
from quantline.runtime.compilers.loading import CompiledModel
from quantline.runtime.compilers.manifest import Manifest
from quantline.signature import Feed, Outputs, fits, shape_text, sizes_of
from quantline.targets.conformance import listed
from quantline.verify.device import DeviceFindings, measure_accuracy
from quantline.verify.results import DeviceCheck
from quantline.verify.verifier import worst_db
from quantline.workflow.export import float_reference, shipped_feed, shipped_model
from quantline.workflow.prepare import Prepared
from quantline.workflow.request import Context, Request
from quantline.workflow.task import TaskFinder

RUNTIME_NAMES = {
    "litert": "LiteRT",
    "onnxruntime": "onnxruntime",
    "openvino": "OpenVINO",
    "tensorrt": "TensorRT",
    "tvm": "TVM",
    "vela": "LiteRT",
}
_COMPILERS = (
    *("ai-edge-litert", "apache-tvm", "ethos-u-vela", "openvino", "tensorrt", "tensorrt-rtx"),
    "tflite-micro",
)


def installed_compilers() -> list[str]:
    return [f"{name} {found.version}" for name in _COMPILERS for found in distributions(name=name)]


def in_own_runtime(
    request: Request, shipped: Candidate, float_model: ir.Model, feed: Feed
) -> tuple[Candidate, DeviceCheck | None]:
    """Have the model run in the target's own runtime, or else return that runtime's refusal."""
    if (runtime := request.own_runtime) is None or is_large(float_model):
        return shipped, None
    fed = shipped.adapter.to_inputs(feed) if shipped.adapter else feed
    expected = request.runtime.open(shipped.load(), shipped.label).run(fed)
    try:
        for name, output in runtime.open(shipped.load(), shipped.label).run(fed).items():
            if isinstance(expected[name], np.ndarray) and output.ndim != expected[name].ndim:
                raise RuntimeRefusal(
                    f"It gives {name} the shape {shape_text(output.shape)}, in place of "
                    f"{shape_text(expected[name].shape)}. Use the target cpu, or exclude the "
                    "layer that sets this shape."
                )
    except RuntimeRefusal as error:
        return shipped, DeviceCheck.refused(runtime.name, error)
    return replace(shipped, runtime=runtime), None


def named_in(names: Collection[str], model: ir.Model) -> set[str]:
    """Return the nodes that a runtime calls by their name, their result's, or their bias Add's."""
    found = {n for n in model.graph if n.name in names or n.outputs[0].name in names}
    layers = find_layers(model).values()
    found |= {layer.node for layer in layers if layer.bias_slot and layer.bias_slot[0] in found}
    return set(map(name_of, found))


def check_folder(
    context: Context,
    request: Request,
    finder: TaskFinder,
    prepared: Prepared,
    folder: Path,
    manifest: Manifest,
) -> DeviceFindings:
    """Measure a compiled folder on the report's samples, if it runs on this machine."""
    runtime, fed = RUNTIME_NAMES[manifest.backend], shipped_feed(request, prepared)
    outside = [
        f"{listed(step.nodes)}: the folder runs this outside {runtime}, in onnxruntime on the CPU."
        for step in manifest.steps
        if step.runtime != manifest.backend
    ]
    try:
        if not all(t.shape is None or fits(fed[t.name].shape, t.shape) for t in manifest.inputs):
            raise NotRunnableHere("It was compiled for other sizes than the samples have.")
        session = _FolderSession(CompiledModel(folder, manifest))
        session.run(fed)
    except NotRunnableHere as error:
        if manifest.backend == "onnxruntime":  # its CUDA provider has not seen the file
            return DeviceFindings(check=DeviceCheck.by_nobody(str(error)))
        reason = f"It was compiled into {shown(folder)}. {error}"
        check = DeviceCheck(runtime=runtime, ran=False, accepted=True, reason=reason)
        return DeviceFindings(check=check, violations=outside)
    except QuantlineError as error:
        return DeviceFindings(check=DeviceCheck.refused(runtime, error))
    candidate = replace(shipped_model(request, prepared), session=lambda: session)
    is_fixed = all(t.shape is not None and None not in t.shape for t in manifest.inputs)
    found = check_on_device(context, request, finder, prepared, candidate, runtime, is_fixed)
    found.check.file, found.check.speed = shown(folder), recorded_speed_text(manifest)
    found.violations = outside
    return found


def check_on_device(
    context: Context,
    request: Request,
    finder: TaskFinder,
    prepared: Prepared,
    candidate: Candidate,
    runtime: str,
    has_fixed_sizes: bool,
) -> DeviceFindings:
    """Measure a compiled file on the report's samples, as far as they have its sizes."""
    samples, sizes = prepared.samples, sizes_of(prepared.workload.feed)
    if has_fixed_sizes and any(s.shape is None or None in s.shape for s in prepared.data.inputs):
        fit, choose, report = (
            tuple(sample for sample in role if sizes_of(sample.first_step()) == sizes)
            for role in (samples.fit, samples.choose, samples.report)
        )
        held_out = samples.held_out and bool(report)
        samples = replace(samples, fit=fit, choose=choose, report=report or fit, held_out=held_out)
    has_task = not (request.config.uses_random_data or prepared.is_random)
    accuracy = measure_accuracy(
        Evaluator(request.runtime, float_reference(request), context.progress, open_models=2),
        candidate,
        prepared.model,
        samples,
        finder.task.for_calibration_samples if has_task else None,
        prepared.workload.total,
    )
    check = DeviceCheck(
        runtime=runtime, ran=True, accepted=True, sqnr_db=worst_db(accuracy.outputs)
    )
    return DeviceFindings(check=check, accuracy=accuracy)


class _FolderSession:
    def __init__(self, compiled: CompiledModel) -> None:
        self._compiled = compiled
        self.input_names, self.output_names = compiled.input_names, compiled.output_names

    def run(self, feed: Feed, outputs: Sequence[str] | None = None) -> Outputs:
        results = dict(zip(self.output_names, self._compiled.run(feed), strict=True))
        return {name: results[name] for name in outputs or results}
