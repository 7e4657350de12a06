"""quantize: finds or replays the choices, then writes the plan and the model."""

import logging
from collections import Counter
from contextlib import suppress
from pathlib import Path

import onnx
import onnx_ir as ir

from quantline.calibrate.storage import load_statistics
from quantline.errors import QuantlineError
from quantline.export.qdq import Exported
from quantline.export.stamp import stamp
from quantline.files import digest, shown, write_atomically
from quantline.graph.editing import name_of
from quantline.graph.io import output_digest, runnable, save_model
from quantline.graph.layers import find_layers
from quantline.metrics.outputs import node_results
from quantline.quantize.plan import Choices, Plan, Step
from quantline.quantize.quantizer import Quantizer
from quantline.runtime.host import cpu_name
from quantline.runtime.onnxruntime import QUANTIZED, Session
from quantline.search.fast_rules import apply_structural_rules
from quantline.search.loop import search
from quantline.search.techniques import equalize_all
from quantline.search.thresholds import EFFORTS
from quantline.search.trials import Trials
from quantline.targets.schema import Target, load_target
from quantline.workflow.cache import Outcome
from quantline.workflow.choices import brief_for, effort_of, graph_digest, read_plan
from quantline.workflow.float_format import in_float_format
from quantline.workflow.interface import (
    changes_interface,
    dump_layers,
    ignored_interface_keys,
    peel_interface,
)
from quantline.workflow.request import Job

_LOG = logging.getLogger(__name__)
_INTERFACE_KEYS = {"remove_node_type", "remove_node_name", "layer_out_dump"}


class Quantized(Outcome):
    integer_tensors: dict[str, str]
    integer_weights: dict[str, str]


def quantize(job: Job) -> Outcome:
    files, config, settings = job.files, job.config, job.config.quantization_parameters
    searches = settings.effort != "fast" and not settings.plan
    reads = digest(
        job.cache.environment(),
        [output_digest(path) for path in (files.optimized, files.statistics)],
        [sample.digest for sample in job.samples.fit],
        [sample.digest for sample in job.samples.choose] if searches else None,
        (settings.effort, brief_for(job), cpu_name()) if searches else settings.plan,
        (job.wishes.equalize, settings.precision),
        job.target.model_dump(),
        job.choices.model_dump(),
    )
    interface = (
        config.model_parameters.model_dump(include=_INTERFACE_KEYS),
        (settings.input_dtype, settings.output_dtype),
    )
    writes = [files.plan, files.quantized]
    writes += [files.input_steps, files.output_steps] * changes_interface(config)
    writes += [files.unpeeled] * (plain_model(job) == files.unpeeled)
    outcome = job.cache.run(
        "quantize", (reads, interface), writes, Quantized, lambda: _quantize(job, reads)
    )
    job.integer_tensors, job.integer_weights = outcome.integer_tensors, outcome.integer_weights
    return outcome


def plain_model(job: Job) -> Path:
    """The quantized model with the float model's inputs and outputs."""
    differs = changes_interface(job.config) or job.config.model_parameters.layer_out_dump
    return job.files.unpeeled if differs else job.files.quantized


def _quantize(job: Job, reads: str) -> Quantized:
    statistics = load_statistics(job.files.statistics)
    if job.config.is_integer:
        quantizer = Quantizer(
            job.model, statistics, _search_target(job), job.samples.fit, job.progress
        )
        choices, steps, how = _decide(job, quantizer, reads)
        plan, exported = quantizer.build(choices)
    else:
        (plan, exported), steps, how = in_float_format(job, statistics), [], "no search"
    plan = plan.model_copy(
        update={
            "graph": graph_digest(job.model),
            "job": reads,
            "steps": steps,
            "effort": effort_of(job.config),
        }
    )
    for name, node in plan.nodes.items():
        _LOG.debug("%s: %s, as %s", name, node.precision, node.reason)
    warnings = _write(job, exported, plan) + _unloaded(job, plan)
    counts = Counter(plan.nodes[name].precision for name in find_layers(job.model))
    layers = ", ".join(f"{count} {precision}" for precision, count in counts.most_common())
    return Quantized(
        summary=f"layers: {layers or 'none'}; {how}",
        warnings=warnings,
        integer_tensors=exported.integer_tensors,
        integer_weights=exported.integer_weights,
    )


def _search_target(job: Job) -> Target:
    """Types that the user chose may be slow here, and that is no reason to go back to float."""
    usual = load_target(job.config.target_name).activations.dtype, "int8"
    chosen = (
        job.target.activations.dtype,
        job.config.quantization_parameters.weight_dtype,
    ) != usual
    return job.target.but(runs_here=False) if chosen else job.target


def _write(job: Job, exported: Exported, plan: Plan) -> list[str]:
    files, warnings = job.files, []
    models = {files.unpeeled: exported.model.clone()} if plain_model(job) == files.unpeeled else {}
    if changes_interface(job.config):
        peeled = peel_interface(job, exported, plan)
        warnings = list(ignored_interface_keys(job, peeled))
        models |= {files.input_steps: peeled.input_steps, files.output_steps: peeled.output_steps}
    if job.config.model_parameters.layer_out_dump:
        results = node_results(job.model, plan)
        names = [results.get(name, name_of(c.output)) for name, c in find_layers(job.model).items()]
        dump_layers(exported, {name: len(job.workload.shapes[name]) for name in names})
    stamp(exported.model)
    models[files.quantized] = exported.model
    _require_loadable(exported.model)

    files.remove_report()
    for path in (files.input_steps, files.output_steps):
        path.unlink(missing_ok=True)
    for path, model in models.items():
        save_model(model, path)
    write_atomically(files.plan, plan.model_dump_json(indent=1))
    return warnings


def _require_loadable(model: ir.Model) -> None:
    content = runnable(model)
    if isinstance(content, bytes):
        onnx.checker.check_model(content)
    Session(content, QUANTIZED)


def _unloaded(job: Job, plan: Plan) -> list[str]:
    """What `calibration_type: load` could not keep."""
    if job.config.calibration_parameters.calibration_type != "load":
        return []
    trained = {tensor.scale for tensor in job.loaded_tensors.values()}
    layers = [name for name in find_layers(job.model) if plan.nodes[name].precision == "int8"]
    findings = {
        "tensor(s) have no trained scale, and were calibrated": [
            name for name, tensor in plan.tensors.items() if tensor.source == "measured"
        ],
        f"trained scale(s) break the rules of {job.target.name}, and were widened": [
            name
            for name, t in plan.tensors.items()
            if t.source == "loaded" and t.scale not in trained
        ],
        "layer(s) have no trained 8-bit weights that the target takes, and were rounded anew": [
            name for name in layers if name not in job.loaded_weights
        ],
    }
    return [f"{len(names)} {text}, first {names[0]}." for text, names in findings.items() if names]


def _decide(job: Job, quantizer: Quantizer, reads: str) -> tuple[Choices, list[Step], str]:
    settings = job.config.quantization_parameters
    if settings.plan:
        return job.choices, read_plan(settings.plan).steps, f"replayed {shown(settings.plan)}"
    if settings.effort == "fast":
        if job.config.calibration_parameters.calibration_type == "load":
            return job.choices, [], "trained scales"
        choices = equalize_all(quantizer, job.choices) if job.wishes.equalize else job.choices
        return apply_structural_rules(quantizer, choices, job.workload), [], "no search"
    # Timings differ from run to run, so the same job replays its plan instead of searching again.
    with suppress(QuantlineError):
        if (earlier := read_plan(job.files.plan)).job == reads:
            return earlier.choices, earlier.steps, f"replayed {shown(job.files.plan)}"
    trials = Trials(quantizer, job.samples, job.workload, EFFORTS[settings.effort])
    choices = search(trials, job.choices, brief_for(job))
    return (
        choices,
        trials.steps,
        f"kept {sum(s.kept for s in trials.steps[1:])} of {len(trials.steps) - 1} ideas",
    )
