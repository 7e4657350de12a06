"""Compiling a model into a deployable folder, and loading and timing that folder."""

import os
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from quantline.config.compat.onnx2quant import shape_options
from quantline.config.values import parse_shape
from quantline.errors import QuantlineError
from quantline.files import naming_paths
from quantline.graph.interface import is_quantized
from quantline.graph.io import load_model
from quantline.graph.standardize import standardize
from quantline.memory import within_memory
from quantline.report.bench import Bench
from quantline.report.folder_text import check_text, recorded_speed_text
from quantline.runtime.compilers.folder import replaceable_files
from quantline.runtime.compilers.loading import CompiledModel, load_folder
from quantline.runtime.compilers.manifest import TfliteFacts
from quantline.runtime.compilers.recipes import make_recipe, target_and_backend
from quantline.runtime.compilers.shapes import input_specs, set_shapes
from quantline.runtime.registry import get_runtime
from quantline.signature import Shapes
from quantline.targets.conformance import unsupported
from quantline.targets.schema import Target
from quantline.workflow.bench import bench
from quantline.workflow.building import build_folder, require_rules
from quantline.workflow.handoff import write_folder


@dataclass(frozen=True)
class Compiled:
    """A deployable folder, and how its check went."""

    path: Path
    backend: str
    notes: tuple[str, ...]  # what the user should know before deploying
    check: str  # what was run, and how near it came to onnxruntime
    ok: bool  # false if it ran, and its results were wrong
    tflite: TfliteFacts | None = None
    speed: str | None = None  # beside the float model's, if the folder ran
    warning: str | None = None  # the one of `notes` that says it is slower than the float model


@naming_paths()
@within_memory()
def compile_model(
    model: ir.Model | Path,
    target: str,
    output: Path,
    *,
    source: Path | None = None,
    backend: str | None = None,
    arch: str | None = None,
    force: bool = False,
    opt_level: int | None = None,
    shapes: Shapes | None = None,
    ort_format: bool = False,
    c_array: bool = False,
    tune: float | None = None,
) -> Compiled:
    """Compile a model into the folder `output`.

    `shapes` fixes inputs' dynamic axes. `source`, a loaded model's file, is never replaced.
    """
    table, backend = target_and_backend(target, backend)
    source = model if isinstance(model, Path) else source
    has_options = backend or arch or ort_format or c_array or (opt_level, tune) != (None, None)
    if not (table.backend or table.takes_float_model or has_options):
        return _for_vendor(model, table, output, force, source, shapes)
    recipe = make_recipe(table, backend, arch, opt_level, ort_format, c_array, tune=tune)
    replaceable_files(output, force, source)  # before any slow work
    graph = load_model(model) if isinstance(model, Path) else model
    manifest = build_folder(
        graph, recipe, output, get_runtime(), force=force, source=source, shapes=shapes
    )
    ok = manifest.comparison is None or manifest.comparison.matches
    return Compiled(
        output,
        recipe.backend,
        tuple(manifest.notes),
        check_text(manifest),
        ok,
        manifest.tflite,
        recorded_speed_text(manifest),
        manifest.comparison.warning if manifest.comparison else None,
    )


def _for_vendor(
    model: ir.Model | Path,
    target: Target,
    output: Path,
    force: bool,
    source: Path | None,
    shapes: Shapes | None,
) -> Compiled:
    """Check a quantized model by the target's rules, and put it in a folder as it is."""
    graph = load_model(model) if isinstance(model, Path) else model.clone()
    if not is_quantized(graph):
        raise QuantlineError(
            f"{target.name} has no back end here, and the vendor's tool takes a quantized model. "
            f"Quantize this one for the target {target.name} first."
        )
    if shapes:
        standardize(graph)
        set_shapes(graph, shapes)
    require_rules(graph, target)
    notes = unsupported(graph.clone(), target)
    write_folder(graph, target, output, force, source, lambda _: notes)
    check = "only the published rules; give model.onnx to the vendor's tool"
    return Compiled(output, "no back end", tuple(notes), check, True)


@naming_paths()
def load(folder: str | os.PathLike[str], *, threads: int | None = None) -> CompiledModel:
    """Open a folder that `compile` wrote. It may hold machine code, so load only one you trust.

    A run uses `threads` threads, by default one for each core.
    """
    return load_folder(Path(folder), threads)


@naming_paths()
@within_memory()
def bench_folder(
    folder: Path, threads: int | None = None, model: Path | None = None, data: Path | None = None
) -> Bench:
    """Time and check a folder here. `model` and `data` replace the stand-ins that it carries."""
    return bench(folder, get_runtime(), threads, model, data)


def shapes_from_flags(model: Path, dimensions: list[str], shapes: list[str]) -> Shapes:
    """Return the input shapes that `-s batch:1` and `-m name:(1,3,224,224)` ask for."""
    texts = shape_options(model, None, dimensions, shapes).get("input_shape")
    if not isinstance(texts, list):
        return {}
    specs = input_specs(load_model(model))
    return {spec.name: parse_shape(text) for spec, text in zip(specs, texts, strict=True) if text}
