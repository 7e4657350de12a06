"""A conversion's .tflite file: checking early that it can be written, and running it."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from quantline.errors import QuantlineError
from quantline.export.tflite.flatbuffer import read_subgraph, to_bytes
from quantline.export.tflite.writer import translate
from quantline.files import write_atomically
from quantline.graph.io import load_model
from quantline.metrics.evaluator import Candidate, Evaluator
from quantline.runtime.adapters import TflitePorts
from quantline.runtime.compilers.manifest import Manifest
from quantline.runtime.compilers.shapes import set_shapes
from quantline.runtime.litert import TfliteSession
from quantline.signature import Feed, Shapes
from quantline.verify.device import DeviceFindings, check_in_litert
from quantline.workflow.export import float_reference, shipped_model
from quantline.workflow.prepare import Prepared
from quantline.workflow.request import Context, Request
from quantline.workflow.task import TaskFinder


def require_writable(request: Request, prepared: Prepared) -> None:
    """Translate the float model, so that an operator with no TFLite form shows before any work."""
    if not (request.writes_tflite and request.keeps_folder):
        return
    try:
        translate(_with_fixed_sizes(prepared.model.clone(), prepared.workload.feed))
    except QuantlineError as error:
        other = "" if request.target.integer_only else " For ONNX alone, set backend: onnxruntime."
        raise QuantlineError(f"{error}{other}") from error


def sizes_of(feed: Feed) -> Shapes:
    return {name: array.shape for name, array in feed.items()}


def shipped_feed(request: Request, prepared: Prepared) -> Feed:
    """Return one sample, as the quantized ONNX model takes it."""
    adapter, feed = shipped_model(request, prepared).adapter, prepared.workload.feed
    return adapter.to_inputs(feed) if adapter else feed


def deployed_model(request: Request, prepared: Prepared) -> Candidate:
    """The file that goes to the device: the .tflite if there is one that takes every size."""
    is_fixed = all(s.shape is not None and None not in s.shape[1:] for s in prepared.data.inputs)
    if not (request.writes_tflite and request.keeps_folder and is_fixed):
        return shipped_model(request, prepared)

    model = _with_fixed_sizes(load_model(request.files.quantized), shipped_feed(request, prepared))
    subgraph = translate(model, request.signed_pixels, for_npu=request.backend == "vela")
    write_atomically(request.files.tflite, to_bytes(subgraph))
    return _candidate(request, prepared, request.files.tflite)


def check_tflite(
    context: Context,
    request: Request,
    finder: TaskFinder,
    prepared: Prepared,
    path: Path,
    manifest: Manifest,
) -> DeviceFindings:
    """Measure the file on the report's samples, as far as they have its fixed sizes."""
    samples, sizes = prepared.samples, sizes_of(prepared.workload.feed)
    if any(spec.shape is None or None in spec.shape for spec in prepared.data.inputs):
        fit, choose, report = (
            tuple(sample for sample in role if sizes_of(sample.feed()) == sizes)
            for role in (samples.fit, samples.choose, samples.report)
        )
        held_out = samples.held_out and bool(report)
        samples = replace(samples, fit=fit, choose=choose, report=report or fit, held_out=held_out)
    has_task = not (request.config.uses_random_data or prepared.is_random)
    session = TfliteSession(path)
    candidate = replace(_candidate(request, prepared, path), session=lambda: session)
    feed = TflitePorts(session.subgraph, None).to_inputs(shipped_feed(request, prepared))
    return check_in_litert(
        Evaluator(request.runtime, float_reference(request), context.progress, open_models=2),
        candidate,
        prepared.model,
        samples,
        finder.task.for_calibration_samples if has_task else None,
        prepared.workload.total,
        manifest,
        path,
        min(session.milliseconds(feed) for _ in range(3)),
    )


def _with_fixed_sizes(model: ir.Model, feed: Feed) -> ir.Model:
    set_shapes(model, sizes_of(feed))
    return model


def _candidate(request: Request, prepared: Prepared, path: Path) -> Candidate:
    adapter = TflitePorts(read_subgraph(path), shipped_model(request, prepared).adapter)
    return Candidate(lambda: path, path.name, adapter=adapter, session=lambda: TfliteSession(path))
