"""From a model to a folder: check the rules, build, try it out, put in place."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path

import onnx_ir as ir

from quantline.data.limits import require_affordable
from quantline.errors import QuantlineError
from quantline.files import printable
from quantline.graph.float_form import float_form
from quantline.graph.interface import is_quantized
from quantline.graph.io import serialize
from quantline.graph.standardize import standardize
from quantline.parallel import CORES
from quantline.runtime.compilers.base import Built, Recipe, backend_named
from quantline.runtime.compilers.folder import digests, staging
from quantline.runtime.compilers.manifest import MANIFEST, Manifest
from quantline.runtime.compilers.shapes import describe, input_specs, random_feed, set_shapes
from quantline.runtime.protocol import Runtime
from quantline.signature import Feed, Shapes, fits
from quantline.targets.conformance import broken_rules
from quantline.targets.schema import TFLITE_BACKENDS, Target, load_target
from quantline.workflow.trial_run import TrialRun


def build_folder(
    model: ir.Model,
    recipe: Recipe,
    folder: Path,
    runtime: Runtime,
    *,
    force: bool,
    source: Path | None = None,
    shapes: Shapes | None = None,
    samples: Sequence[Feed] = (),
    float_model: ir.Model | None = None,
) -> Manifest:
    """Compile a copy of the model, whose file is `source`, and check the result on `samples`.

    It is timed beside `float_model`, which takes the same inputs, or else beside its float form.
    """
    for spec in input_specs(model):
        asked = zip_longest((shapes or {}).get(spec.name, ()), spec.shape or ())
        require_affordable(spec.name, [size or declared for size, declared in asked])
    notes = _require_conformance(model, recipe)
    model = model.clone()
    standardize(model)
    content, label = serialize(model), source.name if source else "the model"
    as_written = runtime.open(content, label, optimize=False)
    if shapes:
        set_shapes(model, shapes)
    float_model = float_model or float_form(model)  # before the back end changes the model
    with staging(folder, force, source) as aside:
        recipe = replace(recipe, earlier_build=recipe.earlier_build or folder)
        built = backend_named(recipe.backend).build(model, recipe, aside)
        manifest = _manifest(model, recipe, built, aside, source)
        manifest.notes += notes
        sized = [(spec.name, spec.shape) for spec in input_specs(model) if spec.shape is not None]
        samples = [s for s in samples if all(fits(s[name].shape, shape) for name, shape in sized)]
        optimized = partial(runtime.open, content, label, threads=CORES)
        trial = TrialRun(
            aside, manifest, recipe, built, runtime, as_written, optimized, float_model
        )
        trial.run(samples, samples[0] if samples else random_feed(model))
        (aside / MANIFEST).write_text(manifest.model_dump_json(indent=1), "utf-8")
    return manifest


def _require_conformance(model: ir.Model, recipe: Recipe) -> list[str]:
    """Raise for the rules that the model breaks. Return notes on those that the back end mends."""
    targets, notes = [recipe.target], []
    if recipe.backend == "tensorrt" and recipe.target.backend != "tensorrt":
        targets.append(load_target("tensorrt"))
    if recipe.backend in TFLITE_BACKENDS:
        own = recipe.target if recipe.target.is_for_tflite else load_target("tflite")
        targets = [own.but(operators={}, accepts=(*own.accepts, "any_bias"))]
        notes = [
            f"The writer converted to what TFLite needs. {v}" for v in broken_rules(model, own)
        ]
    for target in targets:
        require_rules(model, target)
    return notes


def require_rules(model: ir.Model, target: Target) -> None:
    if broken := broken_rules(model, target):
        remedy = f"Quantize the float model for the target {target.name}."
        heading = f"The model breaks the rules of {target.name}. {remedy}"
        raise QuantlineError("\n".join([heading, *broken]))


def _manifest(
    model: ir.Model, recipe: Recipe, built: Built, folder: Path, source: Path | None
) -> Manifest:
    notes = list(built.notes)
    if recipe.target.backend is None:
        notes.append(
            f"This folder runs in {recipe.backend}, not on {recipe.target.name} hardware. "
            "For the vendor's tool, name no back end."
        )
    return Manifest(
        generator="quantline",
        source=printable(source.name) if source else None,
        target=recipe.target.name,
        backend=recipe.backend,
        device=recipe.device,
        arch=built.arch,
        library=built.library.__name__,
        library_version=built.library.__version__,
        quantized=is_quantized(model),
        inputs=built.inputs or list(map(describe, model.graph.inputs)),
        outputs=built.outputs or list(map(describe, model.graph.outputs)),
        tflite=built.tflite,
        steps=built.steps,
        files=digests(folder),
        notes=notes,
    )
