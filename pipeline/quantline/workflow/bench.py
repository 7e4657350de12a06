"""`quantline bench`: a folder's speed and accuracy, on the machine where it will run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import filterfalse
from pathlib import Path

import numpy as np
import onnx_ir as ir

from quantline.data.archive import Archives
from quantline.data.dataset import Dataset, ReadOptions
from quantline.data.listing import input_folders, list_tensors
from quantline.data.random import random_sources
from quantline.data.samples import Sample
from quantline.errors import QuantlineError
from quantline.files import file_digest, shown
from quantline.graph.float_form import float_form
from quantline.graph.interface import declared_inputs, is_quantized
from quantline.graph.io import load_model
from quantline.graph.standardize import standardize
from quantline.report.bench import Bench
from quantline.runtime.compilers.bench_file import BenchFile, read_bench_file
from quantline.runtime.compilers.loading import load_folder, thread_count
from quantline.runtime.compilers.manifest import BENCH_FILE, Manifest, Tensor, read_manifest
from quantline.runtime.host import cpu_name
from quantline.runtime.protocol import Runtime
from quantline.signature import Feed, InputSpec, Outputs, fits
from quantline.workflow.comparing import SAMPLES, as_folder_takes, compare, outputs_of
from quantline.workflow.speed import measure_speed

_SECONDS = 3.0  # of timing
_MOST_SAMPLES = 16
_WORK_DEPENDS_ON_VALUES = ("Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Unique")


@dataclass(frozen=True)
class _Reference:
    """What the folder is fed, and what it is held against."""

    feeds: list[Feed]
    expected: list[Outputs]  # empty if nothing is known of them
    float_model: ir.Model | None
    notes: list[str]
    stored: BenchFile | None = None  # if `expected` are its excerpts


def bench(
    folder: Path, runtime: Runtime, threads: int | None, model: Path | None, data: Path | None
) -> Bench:
    """`model` and `data` take the place of the folder's own bench file."""
    threads, manifest = thread_count(threads), read_manifest(folder)
    if manifest.backend == "none":
        raise QuantlineError(
            f"{shown(folder)} holds what the tool for {manifest.target} takes, and nothing that is "
            "compiled. Time that tool's result on the device."
        )
    if data and not model:
        raise QuantlineError("--data needs a model to compare the results with. Add --model.")
    compiled = load_folder(folder, threads)
    given = _given(folder, manifest, runtime, model, data) if model else _own(folder, manifest)
    fed = as_folder_takes(given.feeds, folder, manifest)
    actual = [outputs_of(compiled, feed) for feed in fed]
    found, notes = None, list[str]()
    if given.expected:
        actual = given.stored.excerpts(actual) if given.stored else actual
        found, notes = compare(manifest.outputs, given.expected, actual, "compiled", bool(data))
    float_run = None
    if given.float_model is not None:
        session = runtime.open(given.float_model, "the float model", threads=threads)
        float_run = partial(session.run, given.feeds[0])
    elif given.expected:
        notes.append("No float model was timed, as there is none to be had. Give it with --model.")
    if is_for_npu := manifest.backend == "vela":
        notes.append("This timed model.tflite on the CPU. It says nothing about the NPU.")
    run = partial(compiled.run, fed[0])
    speed = measure_speed(manifest, run, float_run, threads, _SECONDS, warns=not is_for_npu)
    return Bench(
        backend=manifest.backend,
        device=manifest.device,
        cpu=cpu_name(),
        threads=threads,
        latency_ms=speed.latency_ms,
        float_latency_ms=speed.float_latency_ms,
        **found.model_dump(include={"input", "samples", "sqnr_db", "matches"}) if found else {},
        warnings=[*given.notes, *notes, *filter(None, [speed.warning])],
    )


def _stored(folder: Path, manifest: Manifest) -> BenchFile | None:
    path = folder / BENCH_FILE
    if BENCH_FILE not in manifest.files or not path.is_file():
        return None
    if file_digest(path) != manifest.files[BENCH_FILE]:
        raise QuantlineError(
            f"{shown(path)} has changed since it was compiled. Copy the whole folder again."
        )
    return read_bench_file(folder)


def _own(folder: Path, manifest: Manifest) -> _Reference:
    if (stored := _stored(folder, manifest)) is None:
        note = (
            f"The folder has no {BENCH_FILE}, so no float model was timed and the results were not "
            "checked. Give the float model with --model, or compile again."
        )
        return _Reference(_random_feeds(_port_specs(manifest)), [], None, [note])
    nodes = stored.float_model.graph.all_nodes() if stored.float_model else ()
    notes = [
        f"The float model was timed with random weights, which may change the work of its {kind}. "
        "For an exact figure, give it with --model."
        for kind in sorted({node.op_type for node in nodes} & set(_WORK_DEPENDS_ON_VALUES))[:1]
    ]
    return _Reference(stored.feeds, stored.expected, stored.float_model, notes, stored)


def _given(
    folder: Path, manifest: Manifest, runtime: Runtime, path: Path, data: Path | None
) -> _Reference:
    model = load_model(path)
    standardize(model)
    specs = _shared_inputs(manifest, model, path)
    feeds = _read_feeds(specs, data) if data else _random_feeds(specs)
    if manifest.quantized and not is_quantized(model) and not data:
        # Random inputs lie outside the quantized ranges, so a float model's results would differ.
        if stored := _stored(folder, manifest):
            return _Reference(stored.feeds, stored.expected, model, [], stored)
        note = "The results were not checked. Add samples with --data."
        return _Reference(feeds, [], model, [note])
    session = runtime.open(model, shown(path), optimize=not is_quantized(model))
    return _Reference(feeds, list(map(session.run, feeds)), float_form(model), [])


def _port_specs(manifest: Manifest) -> list[InputSpec]:
    return [InputSpec(port.name, np.dtype(port.dtype), port.shape) for port in manifest.inputs]


def _shared_inputs(manifest: Manifest, model: ir.Model, path: Path) -> list[InputSpec]:
    """Return the model's inputs, with the sizes that the folder was compiled for."""
    specs = {spec.name: spec for spec in declared_inputs(model, path)}
    outputs = {value.name: value.dtype for value in model.graph.outputs}

    def takes(port: Tensor) -> bool:
        spec = specs.get(port.name)
        if spec is None or (spec.dtype.name != port.dtype and port.scale is None):
            return False
        return spec.shape is None or port.shape is None or fits(port.shape, spec.shape)

    def gives(port: Tensor) -> bool:
        dtype = outputs.get(port.name)
        return dtype is not None and dtype.numpy().name == port.dtype

    misfits = [*filterfalse(takes, manifest.inputs), *filterfalse(gives, manifest.outputs)]
    unfed = specs.keys() - {port.name for port in manifest.inputs}
    if names := [port.name for port in misfits] + sorted(unfed):
        raise QuantlineError(
            f"{shown(path)} and the folder differ in the name, type or shape of {names[0]!r}. Give "
            "the model that was compiled. After `convert`, that is the one whose name ends in "
            "_quantized_model.onnx; _original_float_model.onnx is its float model."
        )
    return [replace(specs[port.name], shape=port.shape) for port in manifest.inputs]


def _random_feeds(specs: Sequence[InputSpec]) -> list[Feed]:
    return [Sample([sources]).feed() for sources in random_sources(specs)[:SAMPLES]]


def _read_feeds(specs: Sequence[InputSpec], data: Path) -> list[Feed]:
    with Archives() as archives:
        folders = input_folders(archives.folder(data), [spec.name for spec in specs])
        columns = [list_tensors(folder).files for folder in folders]
        options = ReadOptions("skimage", list, [None] * len(specs))
        columns *= len(specs) // len(columns)  # .npz files hold all inputs
        dataset = Dataset(specs, columns, options, archives.as_named)
        return [sample.feed() for sample in dataset.samples(dataset.items[:_MOST_SAMPLES])]
