"""A conversion's .tflite file: checking early that it can be written, and running it."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from quantline.errors import QuantlineError
from quantline.export.tflite.flatbuffer import read_subgraph, to_bytes
from quantline.export.tflite.writer import translate
from quantline.files import write_atomically
from quantline.graph.control_flow import nested
from quantline.graph.io import load_model
from quantline.metrics.evaluator import Candidate
from quantline.runtime.adapters import TflitePorts
from quantline.runtime.compilers.manifest import Manifest
from quantline.runtime.compilers.shapes import set_shapes
from quantline.runtime.litert import TfliteSession
from quantline.signature import Feed, sizes_of
from quantline.verify.device import DeviceFindings
from quantline.workflow.device import check_on_device, in_own_runtime
from quantline.workflow.export import shipped_feed, shipped_model
from quantline.workflow.prepare import Prepared
from quantline.workflow.request import Context, Request
from quantline.workflow.task import TaskFinder


def require_writable(request: Request, prepared: Prepared) -> None:
    """Translate the float model, so that an operator with no TFLite form shows before any work."""
    if not (request.writes_tflite and request.keeps_folder):
        return
    try:
        translate(_with_fixed_sizes(nested(prepared.model).clone(), prepared.workload.feed))
    except QuantlineError as error:
        other = "" if request.target.integer_only else " For ONNX alone, set backend: onnxruntime."
        raise QuantlineError(f"{error}{other}") from error


def deployed_model(request: Request, prepared: Prepared) -> Candidate:
    """The file that goes to the device: the .tflite if there is one that takes every size."""
    is_fixed = all(s.shape is not None and None not in s.shape[1:] for s in prepared.data.inputs)
    if not (request.writes_tflite and request.keeps_folder and is_fixed):
        shipped = shipped_model(request, prepared)
        return in_own_runtime(request, shipped, prepared.model, prepared.workload.feed)[0]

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
    session = TfliteSession(path)
    candidate = replace(_candidate(request, prepared, path), session=lambda: session)
    feed = TflitePorts(session.subgraph, None).to_inputs(shipped_feed(request, prepared))
    found = check_on_device(context, request, finder, prepared, candidate, "LiteRT", True)
    facts = {
        "size_bytes": path.stat().st_size,
        "latency_ms": min(session.milliseconds(feed) for _ in range(3)),
        **{name: getattr(manifest, name) for name in ("inputs", "outputs", "tflite")},
    }
    return found.model_copy(update={"check": found.check.model_copy(update=facts)})


def _with_fixed_sizes(model: ir.Model, feed: Feed) -> ir.Model:
    set_shapes(model, sizes_of(feed))
    return model


def _candidate(request: Request, prepared: Prepared, path: Path) -> Candidate:
    adapter = TflitePorts(read_subgraph(path), shipped_model(request, prepared).adapter)
    return Candidate(lambda: path, path.name, adapter=adapter, session=lambda: TfliteSession(path))
