"""The compile stage: builds the deployable folder, with the target's back end or the config's."""

import tempfile
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path

from quantline.config.schema import Config
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.graph.io import load_model, output_digest
from quantline.runtime.compilers.base import Recipe
from quantline.runtime.compilers.cuda import find_gpu
from quantline.runtime.compilers.folder import is_vacant
from quantline.runtime.compilers.litert import FILE
from quantline.runtime.compilers.manifest import MANIFEST, Manifest, damaged_files, own_manifest
from quantline.runtime.compilers.recipes import make_recipe
from quantline.runtime.host import cpu_name
from quantline.signature import shape_text
from quantline.targets.schema import TFLITE_BACKENDS, Target
from quantline.verify.device import DeviceFindings
from quantline.workflow.building import build_folder, comparison_text
from quantline.workflow.cache import Outcome
from quantline.workflow.prepare import Prepared
from quantline.workflow.request import Context, Request
from quantline.workflow.task import TaskFinder
from quantline.workflow.tflite import check_tflite, shipped_feed, sizes_of

_COMPILERS = ("apache-tvm", "openvino", "tensorrt", "ai-edge-litert", "ethos-u", "tflite")
_KEYS = ("backend", "arch", "c_array")


class _Record(Outcome):
    device: DeviceFindings | None = None


def check_compiler(config: Config, target: Target) -> None:
    """Raise if the config asks for a build that cannot be made here."""
    if _is_requested(config, target):
        with config.blaming(next(filter(config.value, _KEYS), "target")):
            _recipe(config, target)


def compile(
    context: Context, request: Request, finder: TaskFinder, prepared: Prepared
) -> tuple[DeviceFindings | None, Outcome]:
    target, shared = request.target, request.files.compiled
    if shared is None or not request.keeps_folder:
        summary = "skipped; `quantline compile` builds a deployable folder"
        device = _check_aside(context, request, finder, prepared) if target.is_for_tflite else None
        return device, Outcome(summary=summary)
    folder, is_requested = _folder(request, shared), _is_requested(request.config, target)
    if not (target.backend or is_requested):
        summary = f"skipped; for {target.name}, the QDQ model goes to the vendor's tool"
        return None, Outcome(summary=summary, warnings=_stale(folder))
    try:
        done = _cached(context, request, finder, prepared, folder)
    except QuantlineError as error:
        if is_requested:
            raise
        # Nobody asked for this build, so its failure must not cost the report.
        cause = " ".join(str(error).splitlines())
        device = DeviceFindings.not_run(cause) if target.is_for_tflite else None
        warnings = [f"Not compiled: {cause}", *_stale(folder)]
        return device, Outcome(summary="skipped", warnings=warnings)
    if target.is_for_tflite and not done.device:
        return DeviceFindings.not_run("no .tflite file was written, as the config asks."), done
    return done.device, done


def _is_requested(config: Config, target: Target) -> bool:
    return any(map(config.value, _KEYS)) or (target.is_for_tflite and target.integer_only)


def _recipe(config: Config, target: Target) -> Recipe:
    keys = config.compiler_parameters
    return make_recipe(target, keys.backend, keys.arch, c_array=keys.c_array)


def _check_aside(
    context: Context, request: Request, finder: TaskFinder, prepared: Prepared
) -> DeviceFindings:
    """Build a .tflite file only to measure it, for a door that writes none."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            recipe, folder = make_recipe(request.target, "litert"), Path(scratch, "compiled")
            manifest = _build(request, prepared, recipe, folder)
            return check_tflite(context, request, finder, prepared, folder / FILE, manifest)
    except QuantlineError as error:
        if request.target.integer_only and request.writes_tflite:
            raise
        return DeviceFindings.not_run(" ".join(str(error).splitlines()))


def _folder(request: Request, shared: Path) -> Path:
    """Return `compiled/`, unless that holds another prefix's build or the user's own files."""
    name = request.files.quantized.name
    own = shared.with_name(f"{request.config.model_parameters.output_model_file_prefix}_compiled")
    if own_manifest(own):
        return own
    manifest = own_manifest(shared)
    return shared if is_vacant(shared) or (manifest and manifest.source == name) else own


def _stale(folder: Path) -> list[str]:
    if not own_manifest(folder):
        return []
    return [f"{shown(folder)} is from an earlier run, and may hold another model."]


def _cached(
    context: Context, request: Request, finder: TaskFinder, prepared: Prepared, folder: Path
) -> _Record:
    recipe = replace(_recipe(request.config, request.target), signed_pixels=request.signed_pixels)
    gpu, files = find_gpu() if recipe.device == "cuda" else None, request.files
    is_measured = recipe.backend in TFLITE_BACKENDS
    reads = (
        output_digest(files.quantized),
        (recipe.target.model_dump(), recipe.backend, recipe.arch, shown(folder)),
        (cpu_name(), gpu and gpu.arch, recipe.c_array, recipe.signed_pixels),
        sorted(
            f"{d.name} {d.version}"
            for d in distributions()
            if d.name.replace("_", "-").startswith(_COMPILERS)
        )
        if recipe.backend != "onnxruntime"
        else None,
        (output_digest(files.original), [s.digest for s in prepared.samples.all()], finder.key)
        if is_measured
        else None,
    )

    def compute() -> _Record:
        manifest = _build(request, prepared, recipe, folder)
        summary = f"{shown(folder)}, with {recipe.backend}: {comparison_text(manifest)}"
        done = _Record(summary=summary, warnings=list(manifest.notes))
        if (shared := files.compiled) and folder != shared:
            done.warnings.append(
                f"{shown(shared)} belongs to something else, so this build is in {shown(folder)}."
            )
        if is_measured:
            done.device = check_tflite(context, request, finder, prepared, folder / FILE, manifest)
            done.device.check.file = shown(folder / FILE)
        return done

    # The manifest has the other files' hashes, so it stands for them in the cache.
    manifest = own_manifest(folder)
    is_whole = manifest is not None and not damaged_files(folder, manifest)
    cache = replace(context.cache, force=context.cache.force or not is_whole)
    return cache.run("compile", reads, [folder / MANIFEST], _Record, compute)


def _build(request: Request, prepared: Prepared, recipe: Recipe, folder: Path) -> Manifest:
    path, sample = request.files.quantized, shipped_feed(request, prepared)
    shapes = sizes_of(sample) if recipe.backend in TFLITE_BACKENDS else None
    manifest = build_folder(
        load_model(path),
        recipe,
        folder,
        request.runtime,
        force=True,
        source=path,
        shapes=shapes,
        sample=sample,
    )
    open_axes = [s.name for s in prepared.data.inputs if s.shape is None or None in s.shape[1:]]
    if shapes and open_axes:
        sizes = "; ".join(f"{name} {shape_text(shapes[name])}" for name in open_axes)
        manifest.notes.append(
            f"A .tflite file has fixed sizes, so it takes those of a sample: {sizes}. "
            "For others, set input_shape."
        )
    return manifest
