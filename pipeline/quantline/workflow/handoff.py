"""The folder of a target with no back end here. It holds what the vendor's tool takes."""

import math
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

import onnx_ir as ir
import yaml

from quantline.data.samples import Sample
from quantline.export import horizon
from quantline.files import printable
from quantline.graph.interface import is_quantized
from quantline.graph.io import load_model, serialize
from quantline.graph.outputs import declare_outputs
from quantline.graph.standardize import infer_shapes, opset_of, with_opset
from quantline.prepare.lowering.opset import CannotLower, lowered
from quantline.quantize.equalization.chains import find_chains
from quantline.quantize.equalization.rewrite import equalize
from quantline.quantize.plan import Plan
from quantline.quantize.saved_plan import read_plan
from quantline.runtime.compilers.base import whole_model_step
from quantline.runtime.compilers.folder import digests, staging
from quantline.runtime.compilers.manifest import MANIFEST, Manifest
from quantline.runtime.compilers.shapes import describe, set_shapes
from quantline.signature import Array, InputSpec, Shapes, sizes_of
from quantline.targets.schema import LEAST_OPSET, PER_AXIS_OPSET, Target
from quantline.workflow.cleanup import SAME_DB, ExpectedOutputs, cleaned_up
from quantline.workflow.prepare import Prepared
from quantline.workflow.request import Request


def write_folder(
    model: ir.Model,
    target: Target,
    folder: Path,
    force: bool,
    source: Path | None,
    add_files: Callable[[Path], list[str]] = lambda _: [],
) -> Manifest:
    """Write the model, and what `add_files` adds. That returns notes for the manifest."""
    with staging(folder, force, source) as aside:
        (aside / horizon.MODEL_FILE).write_bytes(serialize(model))
        notes = add_files(aside)
        manifest = Manifest(
            generator="quantline",
            source=printable(source.name) if source else None,
            target=target.name,
            backend="none",
            device="cpu",
            arch=None,
            library="onnx",
            library_version=version("onnx"),
            quantized=is_quantized(model),
            inputs=list(map(describe, model.graph.inputs)),
            outputs=list(map(describe, model.graph.outputs)),
            steps=[whole_model_step(model, "onnxruntime", "cpu", horizon.MODEL_FILE)],
            files=digests(aside),
            notes=notes,
        )
        (aside / MANIFEST).write_text(manifest.model_dump_json(indent=1), "utf-8")
    return manifest


def hand_over(request: Request, prepared: Prepared, folder: Path) -> tuple[Manifest, str]:
    """Write the folder of a conversion. Also return what to do with it."""
    target, source = request.target, request.files.quantized
    if not target.takes_float_model:
        manifest = write_folder(load_model(source), target, folder, True, source)
        return manifest, f"give its {horizon.MODEL_FILE} to the vendor's tool"
    config, plan, samples = request.config, read_plan(request.files.plan), prepared.data.samples
    toolchain = horizon.Toolchain(config.model_parameters.march or horizon.USUAL_MARCH)
    first, inputs = samples.fit[0], [*prepared.data.inputs, *prepared.data.others]
    sizes = sizes_of(first.stepping.steps(first.original_feeds()[0])[0])
    model, notes = _float_model(request, prepared, plan, sizes, toolchain)
    if not config.model_parameters.march:
        notes.append(
            f"{horizon.CONFIG_FILE} is for the chip {toolchain.march}. Set march to yours."
        )

    def add_files(aside: Path) -> list[str]:
        given = [] if config.uses_random_data else [*samples.fit, *samples.choose, *samples.report]
        unique = list({sample.digest: sample for sample in given}.values())
        count = horizon.write_samples(_runs(request, unique, inputs), sizes, toolchain, aside)
        keys = horizon.vendor_config(config, toolchain, inputs, sizes, model, plan, count > 0)
        text = yaml.safe_dump(keys, sort_keys=False, allow_unicode=True, width=float("inf"))
        heading = f"# In this folder, run: {toolchain.command}\n"
        (aside / horizon.CONFIG_FILE).write_text(heading + text, "utf-8")
        return notes

    manifest = write_folder(model, target, folder, True, source, add_files)
    return manifest, f"in it, run {toolchain.command}"


def _runs(
    request: Request, samples: Sequence[Sample], inputs: Sequence[InputSpec]
) -> Iterator[list[tuple[InputSpec, Array]]]:
    """Yield the inputs of single runs, in the training form.

    The vendor's tool feeds no state back. It gets steps from all over each sequence, with the state
    that the float model has there.
    """
    if not (samples and samples[0].stepping.is_sequence):
        for part in (part for sample in samples for part in sample.parts):
            yield [(reader.spec, reader.read(paths)) for reader, paths in part]
        return
    session = request.runtime.open(request.model_to_run(), "the model")
    share = max(1, horizon.MOST_SAMPLES // len(samples))
    for sample in samples:
        stepping, (part,) = sample.stepping, sample.parts
        steps = stepping.steps({reader.spec.name: reader.read(paths) for reader, paths in part})
        played = stepping.play(session.run, stepping.steps(sample.original_feeds()[0]))
        stride = math.ceil(len(steps) / share)
        for number, (step, (fed, _)) in enumerate(zip(steps, played, strict=True), 1):
            if (len(steps) - number) % stride == 0:
                yield [(spec, (fed | step)[spec.name]) for spec in inputs]


def _float_model(
    request: Request, prepared: Prepared, plan: Plan, sizes: Shapes, toolchain: horizon.Toolchain
) -> tuple[ir.Model, list[str]]:
    """Clean the user's model up and equalize it, with no input adapter: the vendor adds its own."""
    source, target, samples = request.source(), request.target, prepared.data.samples.fit[:1]
    expected = ExpectedOutputs(request.runtime, source.runnable, "the model", samples, False)
    cap = min(toolchain.max_opset, target.max_opset or toolchain.max_opset)
    opset = min(cap, max(opset_of(source.model), LEAST_OPSET))
    model = with_opset(source.model, PER_AXIS_OPSET)
    set_shapes(model, sizes)
    declare_outputs(model, expected.last_step)
    cleaned, _, notes = cleaned_up(
        model, target.fusion_limit, expected, reaches_all_layers=request.reaches_all_layers
    )
    chains = find_chains(cleaned)
    factors = {
        name: values
        for name, values in plan.choices.equalized.items()
        if name in chains and len(values) == chains[name].readers[0].input_channels
        if not chains[name].has_ceiling  # that is exact only within the search's own ranges
    }
    for candidate in (equalize(cleaned, factors).model, model):
        written = lowered(candidate, opset)
        infer_shapes(written)
        if expected.agreement(written) >= SAME_DB:
            return written, notes
    raise CannotLower(f"the model gives other outputs at opset {opset}.")
