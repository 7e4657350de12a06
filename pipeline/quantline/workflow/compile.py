"""The compile stage: builds the deployable folder, with the target's back end or the config's."""

from dataclasses import replace
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

from quantline.config.schema import Config
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.graph.io import load_model, output_digest
from quantline.runtime.compilers.base import Recipe
from quantline.runtime.compilers.cuda import find_gpu
from quantline.runtime.compilers.folder import is_vacant
from quantline.runtime.compilers.manifest import MANIFEST, damaged_files, own_manifest
from quantline.runtime.compilers.recipes import make_recipe
from quantline.runtime.host import cpu_name
from quantline.targets.schema import Target
from quantline.workflow.building import build_folder, comparison_text
from quantline.workflow.cache import Outcome
from quantline.workflow.export import shipped_model
from quantline.workflow.prepare import Prepared
from quantline.workflow.request import Context, Request

_COMPILERS = ("apache-tvm", "openvino", "tensorrt")


def check_compiler(config: Config, target: Target) -> None:
    """Raise if the config asks for a build that cannot be made here."""
    if _is_requested(config):
        try:
            _recipe(config, target)
        except QuantlineError as error:
            key = "backend" if config.compiler_parameters.backend else "arch"
            raise QuantlineError(config.about(key, str(error))) from error


def compile(context: Context, request: Request, prepared: Prepared) -> tuple[None, Outcome]:
    shared = request.files.compiled
    if shared is None or shared.parent != request.files.quantized.parent:  # a scratch folder
        return None, Outcome(summary="skipped; `quantline compile` builds a deployable folder")
    folder, is_requested = _folder(request, shared), _is_requested(request.config)
    if not (request.target.backend or is_requested):
        summary = f"skipped; for {request.target.name}, the QDQ model goes to the vendor's tool"
        return None, Outcome(summary=summary, warnings=_stale(folder))
    try:
        recipe = _recipe(request.config, request.target)
        return None, _cached(context, request, prepared, recipe, folder)
    except QuantlineError as error:
        if is_requested:
            raise
        # Nobody asked for this build, so its failure must not cost the report.
        warnings = [f"Not compiled: {' '.join(str(error).splitlines())}", *_stale(folder)]
        return None, Outcome(summary="skipped", warnings=warnings)


def _is_requested(config: Config) -> bool:
    return bool(config.compiler_parameters.backend or config.compiler_parameters.arch)


def _recipe(config: Config, target: Target) -> Recipe:
    return make_recipe(target, config.compiler_parameters.backend, config.compiler_parameters.arch)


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
    context: Context, request: Request, prepared: Prepared, recipe: Recipe, folder: Path
) -> Outcome:
    gpu = find_gpu() if recipe.device == "cuda" else None
    reads = (
        output_digest(request.files.quantized),
        (recipe.target.model_dump(), recipe.backend, recipe.arch, shown(folder)),
        (cpu_name(), gpu and gpu.arch),
        sorted(f"{d.name} {d.version}" for d in distributions() if d.name.startswith(_COMPILERS))
        if recipe.backend != "onnxruntime"
        else None,
    )
    # The manifest has the other files' hashes, so it stands for them in the cache.
    manifest = own_manifest(folder)
    is_whole = manifest is not None and not damaged_files(folder, manifest)
    cache = replace(context.cache, force=context.cache.force or not is_whole)
    compute = partial(_compile, request, prepared, recipe, folder)
    return cache.run("compile", reads, [folder / MANIFEST], Outcome, compute)


def _compile(request: Request, prepared: Prepared, recipe: Recipe, folder: Path) -> Outcome:
    path, sample = request.files.quantized, prepared.workload.feed
    if adapter := shipped_model(request, prepared).adapter:
        sample = adapter.to_inputs(sample)
    manifest = build_folder(
        load_model(path), recipe, folder, request.runtime, force=True, source=path, sample=sample
    )
    warnings = list(manifest.notes)
    if (shared := request.files.compiled) and folder != shared:
        warnings.append(
            f"{shown(shared)} belongs to something else, so this build is in {shown(folder)}."
        )
    summary = f"{shown(folder)}, with {recipe.backend}: {comparison_text(manifest)}"
    return Outcome(summary=summary, warnings=warnings)
