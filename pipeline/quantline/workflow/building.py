"""From a model to a folder: check the rules, build, compare with onnxruntime, put in place."""

from pathlib import Path

import onnx_ir as ir

from quantline.errors import QuantlineError, RuntimeRefusal
from quantline.export.tflite.flatbuffer import read_subgraph
from quantline.graph.interface import is_quantized
from quantline.graph.io import serialize
from quantline.graph.standardize import standardize
from quantline.metrics.outputs import judged_outputs
from quantline.metrics.signal import DEGRADED_DB, GOOD_DB, Energy
from quantline.runtime.adapters import TflitePorts
from quantline.runtime.compilers.base import Built, NotRunnableHere, Recipe, backend_named
from quantline.runtime.compilers.folder import digests, staging
from quantline.runtime.compilers.loading import CompiledModel
from quantline.runtime.compilers.manifest import MANIFEST, Comparison, Manifest
from quantline.runtime.compilers.shapes import describe, input_specs, random_feed, set_shapes
from quantline.runtime.protocol import Runtime, Session
from quantline.signature import Feed, Shapes, fits
from quantline.targets.conformance import broken_rules
from quantline.targets.schema import TFLITE_BACKENDS, Target, load_target
from quantline.verify.micro import check_micro


def build_folder(
    model: ir.Model,
    recipe: Recipe,
    folder: Path,
    runtime: Runtime,
    *,
    force: bool,
    source: Path | None = None,
    shapes: Shapes | None = None,
    sample: Feed | None = None,
) -> Manifest:
    """Compile a copy of the model, whose file is `source`, and check the result on `sample`."""
    notes = _require_conformance(model, recipe)
    model = model.clone()
    standardize(model)
    # onnxruntime's own kernels may saturate on this CPU, so others meet the graph as written.
    is_own = recipe.backend == "onnxruntime" and recipe.device == "cpu"
    reference = runtime.open(
        serialize(model), source.name if source else "the model", optimize=is_own
    )
    if shapes:
        set_shapes(model, shapes)
    with staging(folder, force, source) as aside:
        built = backend_named(recipe.backend).build(model, recipe, aside)
        manifest = _manifest(model, recipe, built, aside, source)
        manifest.notes += notes
        specs = input_specs(model)
        if sample and not all(
            s.shape is None or fits(sample[s.name].shape, s.shape) for s in specs
        ):
            sample = None
        feed = sample or random_feed(model)
        _compare(manifest, aside, built, runtime, reference, feed, is_sample=bool(sample))
        (aside / MANIFEST).write_text(manifest.model_dump_json(indent=1), "utf-8")
    return manifest


def comparison_text(manifest: Manifest) -> str:
    comparison = manifest.comparison
    if comparison is None:
        return "not run here"
    result = f"{min(comparison.sqnr_db.values()):.1f} dB on a {comparison.input}"
    result += " input" * (comparison.input == "random")
    if comparison.ran == "parts":
        return f"not run on a GPU; as ONNX on the CPU, it agrees with the model to {result}"
    return f"ran {'in LiteRT' if manifest.tflite else 'here'}; agrees with onnxruntime to {result}"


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
        source=source.name if source else None,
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


def _compare(
    manifest: Manifest,
    folder: Path,
    built: Built,
    runtime: Runtime,
    reference: Session,
    feed: Feed,
    is_sample: bool,
) -> None:
    """Run the folder beside the reference, and record the result in the manifest."""
    try:
        expected = reference.run(feed)
    except RuntimeRefusal:
        manifest.notes.append("Not run here: the model does not take random inputs.")
        return
    if manifest.tflite:
        feed = TflitePorts(read_subgraph(folder / manifest.steps[0].file), None).to_inputs(feed)
    actual, has_run = dict(feed), True
    try:
        compiled = CompiledModel(folder, manifest)
        actual |= zip(compiled.output_names, compiled.run(feed), strict=True)
    except NotRunnableHere as error:
        has_run = False
        manifest.notes.append(f"Not run here. {error}")
        if not built.parts:
            return
        for part in built.parts:
            session = runtime.open(serialize(part), "a part of the model", optimize=False)
            actual |= session.run({name: actual[name] for name in session.input_names})
    if manifest.tflite:
        manifest.tflite.micro = check_micro(folder / manifest.steps[0].file, feed, actual)
        if (micro_db := manifest.tflite.micro.sqnr_db) is not None and micro_db < DEGRADED_DB:
            manifest.notes.append(
                f"TFLite Micro gives other results than LiteRT ({micro_db:.1f} dB). "
                "Check the file on your board before you deploy it."
            )
    sqnr_db = {
        port.name: Energy.between(
            port.real(expected[port.name]), port.real(actual[port.name])
        ).sqnr_db
        for port in manifest.outputs
    }
    worst = min(judged_outputs(expected) or expected, key=sqnr_db.__getitem__)
    manifest.comparison = Comparison(
        ran="compiled" if has_run else "parts",
        input="sample" if is_sample else "random",
        sqnr_db={name: round(value, 1) for name, value in sqnr_db.items()},
        matches=sqnr_db[worst] >= DEGRADED_DB,
    )
    if sqnr_db[worst] < GOOD_DB:
        manifest.notes.append(
            f"The output {worst} differs from onnxruntime's ({sqnr_db[worst]:.1f} dB). "
            "Check it on your own data before you deploy it, or use another back end."
        )
