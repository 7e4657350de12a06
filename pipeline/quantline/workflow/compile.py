"""The compile stage: builds the deployable folder, with the target's back end or the config's."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import onnx_ir as ir

from quantline.config.schema import Config
from quantline.data.scratch import scratch_folder
from quantline.errors import QuantlineError, RuntimeRefusal
from quantline.files import shown
from quantline.graph.float_form import float_form
from quantline.graph.io import load_model, output_digest
from quantline.prepare.lowering.opset import CannotLower
from quantline.report.folder_text import check_text, recorded_speed_text
from quantline.runtime.compilers.base import Recipe
from quantline.runtime.compilers.cuda import find_gpu
from quantline.runtime.compilers.folder import is_vacant
from quantline.runtime.compilers.litert import FILE
from quantline.runtime.compilers.manifest import MANIFEST, Manifest, damaged_files, own_manifest
from quantline.runtime.compilers.recipes import make_recipe
from quantline.runtime.host import cpu_name
from quantline.signature import Feed, shape_text, sizes_of
from quantline.targets.schema import TFLITE_BACKENDS, Target
from quantline.verify.device import DeviceFindings
from quantline.verify.results import DeviceCheck
from quantline.workflow.building import build_folder
from quantline.workflow.builds import TUNING, remove_builds
from quantline.workflow.cache import Outcome
from quantline.workflow.comparing import SAMPLES
from quantline.workflow.device import RUNTIME_NAMES, check_folder, installed_compilers
from quantline.workflow.export import shipped_feed, shipped_model
from quantline.workflow.handoff import hand_over
from quantline.workflow.prepare import Prepared
from quantline.workflow.preprocess import sample_names
from quantline.workflow.request import Context, Request
from quantline.workflow.state import Ports, require_equal_steps
from quantline.workflow.task import TaskFinder
from quantline.workflow.tflite import check_tflite

_KEYS = ("backend", "arch", "c_array", "tune")


class _Record(Outcome):
    device: DeviceFindings | None = None


def check_compiler(config: Config, target: Target) -> None:
    """Raise if the config asks for a build that cannot be made here."""
    if _is_requested(config, target):
        with config.blaming(next(filter(config.value, _KEYS), "target")):
            _recipe(config, target)


def check_steps(config: Config, target: Target, ports: Ports) -> None:
    """Raise if the model's steps differ in size, and the build that is needed cannot take that."""
    backend = config.compiler_parameters.backend or target.backend
    if target.static_graph or backend in TFLITE_BACKENDS or _is_requested(config, target):
        with config.blaming("backend" if config.value("backend") else "target"):
            _require_equal_steps(config, target, ports)


def _require_equal_steps(config: Config, target: Target, ports: Ports) -> None:
    backend = config.compiler_parameters.backend or target.backend
    if target.static_graph or target.takes_float_model:
        require_equal_steps(ports, target.name)
    elif backend and backend not in ("onnxruntime", "openvino"):
        require_equal_steps(ports, RUNTIME_NAMES[backend])


def compile(
    context: Context, request: Request, finder: TaskFinder, prepared: Prepared
) -> tuple[DeviceFindings | None, Outcome]:
    target, shared = request.target, request.files.compiled
    if shared is None or not request.keeps_folder:
        summary = "skipped; `quantline compile` builds a deployable folder"
        device = _check_aside(context, request, finder, prepared) if target.is_for_tflite else None
        return device, Outcome(summary=summary)
    folder, is_requested = _folder(request, shared), _is_requested(request.config, target)
    try:
        _require_equal_steps(request.config, target, request.ports)
        if target.backend or is_requested:
            done = _cached(context, request, finder, prepared, folder)
        else:
            done = _for_vendor(context, request, prepared, folder)
    except QuantlineError as error:
        if is_requested:
            raise
        # Nobody asked for this build, so its failure must not cost the report.
        remove_builds(request.files)
        warnings = [f"Not compiled: {' '.join(str(error).splitlines())}"]
        return _failed(request, error), Outcome(summary="skipped", warnings=warnings)
    if target.is_for_tflite and not done.device:
        reason = "No .tflite file was written, as the config asks."
        return DeviceFindings(check=DeviceCheck.by_nobody(reason)), done
    return done.device, done


def _failed(request: Request, error: QuantlineError) -> DeviceFindings | None:
    cause, backend = " ".join(str(error).splitlines()), request.backend
    if backend == "onnxruntime" and request.target.runs_in_onnxruntime:
        return None  # the quantized model itself has run there
    if backend and isinstance(error, RuntimeRefusal):
        return DeviceFindings(check=DeviceCheck.refused(RUNTIME_NAMES[backend], error))
    broken = [f"The vendor's compiler cannot get this model: {cause}"] * isinstance(
        error, CannotLower
    )
    return DeviceFindings(check=DeviceCheck.by_nobody(cause), violations=broken)


def _is_requested(config: Config, target: Target) -> bool:
    return any(map(config.value, _KEYS)) or (target.is_for_tflite and target.integer_only)


def _recipe(config: Config, target: Target) -> Recipe:
    keys = config.compiler_parameters
    return make_recipe(target, keys.backend, keys.arch, c_array=keys.c_array, tune=keys.tune)


def _check_aside(
    context: Context, request: Request, finder: TaskFinder, prepared: Prepared
) -> DeviceFindings | None:
    """Build a .tflite file only to measure it, for a door that writes none."""
    try:
        with scratch_folder() as scratch:
            recipe, folder = make_recipe(request.target, "litert"), scratch / "compiled"
            manifest = _build(request, prepared, recipe, folder)
            return check_tflite(context, request, finder, prepared, folder / FILE, manifest)
    except QuantlineError as error:
        if request.target.integer_only and request.writes_tflite:
            raise
        return _failed(request, error)


def _folder(request: Request, shared: Path) -> Path:
    """Return `compiled/`, unless that holds another prefix's build or the user's own files."""
    name, own = request.files.quantized.name, request.files.compiled_apart
    if own_manifest(own):
        return own
    manifest = own_manifest(shared)
    return shared if is_vacant(shared) or (manifest and manifest.source == name) else own


def _cached(
    context: Context, request: Request, finder: TaskFinder, prepared: Prepared, folder: Path
) -> _Record:
    recipe = replace(_recipe(request.config, request.target), signed_pixels=request.signed_pixels)
    gpu, files = find_gpu() if recipe.device == "cuda" else None, request.files
    # The verify stage has run the model in onnxruntime on the CPU, and in the target's OpenVINO.
    is_measured = (recipe.backend, recipe.device) != (
        "onnxruntime",
        "cpu",
    ) and not request.own_runtime
    reads = (
        (output_digest(files.quantized), output_digest(files.original)),
        (recipe.target.model_dump(), recipe.backend, recipe.arch, recipe.tune, shown(folder)),
        (cpu_name(), gpu and gpu.arch, recipe.c_array, recipe.signed_pixels),
        installed_compilers(),
        [sample.digest for sample in prepared.samples.all()],
        (finder.key, sample_names(prepared.data.samples)) if is_measured else None,
    )

    def compute() -> _Record:
        set_aside = files.records / TUNING
        earlier = set_aside.parent if set_aside.is_file() and not own_manifest(folder) else None
        manifest = _build(request, prepared, replace(recipe, earlier_build=earlier), folder)
        set_aside.unlink(missing_ok=True)
        facts = filter(None, (check_text(manifest), recorded_speed_text(manifest)))
        summary = f"{shown(folder)}, with {recipe.backend}: {'; '.join(facts)}"
        done = _Record(summary=summary, warnings=list(manifest.notes))
        if recipe.backend in TFLITE_BACKENDS:
            done.device = check_tflite(context, request, finder, prepared, folder / FILE, manifest)
            done.device.check.file = shown(folder / FILE)
        elif is_measured:
            done.device = check_folder(context, request, finder, prepared, folder, manifest)
        return done

    return _once(context, request, folder, reads, compute)


def _for_vendor(context: Context, request: Request, prepared: Prepared, folder: Path) -> _Record:
    def compute() -> _Record:
        manifest, next_step = hand_over(request, prepared, folder)
        return _Record(summary=f"{shown(folder)}; {next_step}", warnings=list(manifest.notes))

    config, files = request.config, request.files
    reads = (
        [output_digest(path) for path in (files.original, files.quantized, files.plan)],
        (config.model_dump_json(), config.vendor_keys, request.target.model_dump(), shown(folder)),
        [sample.digest for sample in prepared.data.samples.all()],
    )
    return _once(context, request, folder, reads, compute)


def _once(
    context: Context, request: Request, folder: Path, reads: object, compute: Callable[[], _Record]
) -> _Record:
    # The manifest has the other files' hashes, so it stands for them in the cache.
    manifest = own_manifest(folder)
    is_whole = manifest is not None and not damaged_files(folder, manifest)
    cache = replace(context.cache, force=context.cache.force or not is_whole)
    done = cache.run("compile", reads, [folder / MANIFEST], _Record, compute)
    if (shared := request.files.compiled) and folder != shared:
        done.warnings.append(
            f"{shown(shared)} belongs to something else, so this build is in {shown(folder)}."
        )
    return done


def _float_model(request: Request) -> ir.Model | None:
    """Return the user's model with its input adapter, less any Q/DQ pairs of its training."""
    model = load_model(request.files.original)
    return float_form(model) if request.config.imports_qat else model


def _further_feeds(prepared: Prepared) -> list[Feed]:
    """Read samples to check a build on, besides the workload's."""
    first, feeds = prepared.workload.feed, (s.first_step() for s in prepared.samples.report)
    others = (feed for feed in feeds if not all(np.array_equal(feed[n], first[n]) for n in first))
    return list(islice(others, SAMPLES - 1))


def _build(request: Request, prepared: Prepared, recipe: Recipe, folder: Path) -> Manifest:
    path, sample = request.files.quantized, shipped_feed(request, prepared)
    shapes = sizes_of(sample) if recipe.backend in TFLITE_BACKENDS else None
    adapter = shipped_model(request, prepared).adapter
    others = _further_feeds(prepared)
    manifest = build_folder(
        load_model(path),
        recipe,
        folder,
        request.runtime,
        force=True,
        source=path,
        shapes=shapes,
        samples=[sample, *(map(adapter.to_inputs, others) if adapter else others)],
        float_model=None if adapter else _float_model(request),
    )
    open_axes = [s.name for s in prepared.data.inputs if s.shape is None or None in s.shape[1:]]
    if shapes and open_axes:
        sizes = "; ".join(f"{name} {shape_text(shapes[name])}" for name in open_axes)
        manifest.notes.append(
            f"A .tflite file has fixed sizes, so it takes those of a sample: {sizes}. "
            "For others, set input_shape."
        )
    return manifest
