"""The quantize stage: searches for the choices or replays them, and writes the model."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from quantline.errors import QuantlineError, RuntimeRefusal
from quantline.export.float_formats import export_float_format
from quantline.export.qdq import OnnxExporter
from quantline.files import digest, printable, shown
from quantline.graph.io import output_digest
from quantline.graph.large import is_large
from quantline.graph.layers import find_layers
from quantline.graph.recurrent import find_recurrent
from quantline.quantize.observed import Observer
from quantline.quantize.plan import Choices, Plan, Step
from quantline.quantize.quantized_graph import QuantizedGraph
from quantline.quantize.quantizer import Quantizer
from quantline.quantize.saved_plan import graph_digest, read_plan
from quantline.runtime.host import cpu_name
from quantline.search.equalization import equalize_all
from quantline.search.fast import fast_choices
from quantline.search.fast_rules import apply_structural_rules
from quantline.search.loop import Search
from quantline.search.missed_aim import MISSED_AIM
from quantline.search.thresholds import EFFORTS
from quantline.search.trials import Steering, Trials
from quantline.targets.schema import load_target
from quantline.workflow.cache import Outcome
from quantline.workflow.calibrate import Calibrated
from quantline.workflow.conditions import condition_warnings
from quantline.workflow.embeddings import unread_row_warnings
from quantline.workflow.export import float_reference, write_model, written_files
from quantline.workflow.prepare import Prepared
from quantline.workflow.recurrent import with_causes
from quantline.workflow.request import Context, Request
from quantline.workflow.task import TaskFinder

_LOG = logging.getLogger(__name__)
_PORT_KEYS = (
    "remove_node_type",
    "remove_node_name",
    "input_dtype",
    "output_dtype",
    "split_outputs",
)


@dataclass(frozen=True)
class Quantized:
    # The first call hands over the graph that was written. Later ones rebuild it from the plan.
    graph: Callable[[], QuantizedGraph]
    integer_tensors: Mapping[str, str]  # as in `Exported`
    integer_weights: Mapping[str, str]


@dataclass(frozen=True)
class _Decided:
    choices: Choices
    how: str  # a few words on how they were found
    steps: Sequence[Step] = ()
    seen: int = 0  # as in `Plan.candidates_seen`


class _Record(Outcome):
    integer_tensors: dict[str, str]
    integer_weights: dict[str, str]


def quantize(
    context: Context,
    request: Request,
    finder: TaskFinder,
    prepared: Prepared,
    calibrated: Calibrated,
) -> tuple[Quantized, Outcome]:
    config, job = request.config, job_digest(context, request, finder, prepared, calibrated)
    built: list[QuantizedGraph] = []

    def compute() -> _Record:
        graph, record = _quantize(context, request, finder, prepared, calibrated, job)
        built.append(graph)
        return record

    def graph() -> QuantizedGraph:
        if built:
            return built.pop()  # so that its weights are freed once verify is done
        plan = read_plan(request.files.plan)
        if not config.is_integer:
            return QuantizedGraph(prepared.model, request.target, plan, {})
        with open_quantizer(context, request, prepared, calibrated) as quantizer:
            return replace(quantizer.build(plan.choices), plan=plan)

    ports = list(map(config.value, _PORT_KEYS)), request.signed_pixels
    reads = (job, ports, config.model_parameters.layer_out_dump)
    done = context.cache.run("quantize", reads, written_files(request), _Record, compute)
    return Quantized(graph, done.integer_tensors, done.integer_weights), done


@contextmanager
def open_quantizer(
    context: Context, request: Request, prepared: Prepared, calibrated: Calibrated
) -> Iterator[Quantizer]:
    """Yield a quantizer that knows what earlier runs measured on the same model and samples."""
    config, target = request.config, request.target
    usual = load_target(config.target_name).activations.dtype, "int8"
    if (target.activations.dtype, config.quantization_parameters.weight_dtype) != usual:
        # Types that the user chose may be slow here, and that is no reason to go back to float.
        target = target.but(runs_here=False)
    with calibrated.memo() as memo:
        observer = Observer(
            prepared.model,
            calibrated.statistics(),
            prepared.samples.fit,
            prepared.workload,
            request.runtime,
            context.progress,
            memo,
        )
        yield Quantizer(observer, target, calibrated.hessians)


def make_trials(
    request: Request,
    finder: TaskFinder,
    prepared: Prepared,
    quantizer: Quantizer,
    in_own_runtime: bool = True,
) -> Trials:
    task, original = finder.task, float_reference(request)
    runtime = request.own_runtime if in_own_runtime and not is_large(prepared.model) else None
    steering = Steering(
        task.decisions,
        task.labelled,
        original,
        request.aim.max_bytes,
        finder.key_without_budgets,
        runtime,
        request.has_own_operators,
    )
    return Trials(
        quantizer, prepared.samples, prepared.workload, EFFORTS[prepared.effort], steering
    )


def earlier_plan(request: Request, job: str) -> Plan | None:
    """Timings differ from run to run, so the same job replays its plan in place of a search."""
    with suppress(QuantlineError):
        if (earlier := read_plan(request.files.plan)).job == job:
            return earlier
    return None


def job_digest(
    context: Context,
    request: Request,
    finder: TaskFinder,
    prepared: Prepared,
    calibrated: Calibrated,
) -> str:
    """Hash all that the choices depend on."""
    settings, samples = request.config.quantization_parameters, prepared.samples
    searches = not settings.plan
    return digest(
        context.cache.environment(),
        [output_digest(path) for path in (prepared.path, calibrated.path)],
        [sample.digest for sample in samples.fit],
        [sample.digest for sample in samples.choose] if searches else None,
        (prepared.effort, request.aim, finder.key, cpu_name()) if searches else settings.plan,
        (request.overrides, settings.precision, request.has_own_operators),
        request.target.model_dump(),
        calibrated.choices.key,
    )


def _quantize(
    context: Context,
    request: Request,
    finder: TaskFinder,
    prepared: Prepared,
    calibrated: Calibrated,
    job: str,
) -> tuple[QuantizedGraph, _Record]:
    settings, choices = request.config.quantization_parameters, calibrated.choices
    if request.config.is_integer:
        with open_quantizer(context, request, prepared, calibrated) as quantizer:
            decided = _decide(request, finder, prepared, quantizer, choices, job)
            graph = quantizer.build(decided.choices)
        exported = OnnxExporter().export(graph)
    else:
        number_format, decided = settings.precision, _Decided(choices, "no search")
        graph, exported = export_float_format(
            prepared.model, number_format, request.target, choices, calibrated.statistics()
        )
    hashes = {"graph": graph_digest(prepared.model, choices), "job": job}
    plan = graph.plan.but(
        nodes=with_causes(request, graph.model, graph.plan.nodes, decided.choices, decided.steps),
        steps=list(decided.steps),
        candidates_seen=decided.seen,
        effort=prepared.effort,
        **hashes,
    )
    graph = replace(graph, plan=plan)
    for name, node in graph.plan.nodes.items():
        _LOG.debug("%s: %s, as %s", name, node.precision, node.reason)
    warnings = write_model(request, prepared, graph, exported)
    warnings += [step.reason for step in decided.steps if step.choice == MISSED_AIM]
    rounded = {name for name, node in plan.nodes.items() if node.precision != "float32"}
    warnings += condition_warnings(request, prepared, rounded)
    warnings += unread_row_warnings(request, prepared, plan)
    if request.config.imports_qat:
        warnings += _qat_warnings(prepared, graph.plan)
    counts = Counter(
        graph.plan.nodes[name].precision
        for name in (*find_layers(prepared.model), *find_recurrent(prepared.model))
    )
    layers = ", ".join(f"{count} {precision}" for precision, count in counts.most_common())
    return graph, _Record(
        summary=printable(f"layers: {layers or 'none'}; {decided.how}"),
        warnings=warnings,
        integer_tensors=exported.integer_tensors,
        integer_weights=exported.integer_weights,
    )


def _decide(
    request: Request,
    finder: TaskFinder,
    prepared: Prepared,
    quantizer: Quantizer,
    choices: Choices,
    job: str,
) -> _Decided:
    if (path := request.config.quantization_parameters.plan) and (plan := request.saved_plan):
        return _Decided(choices, f"replayed {shown(path)}", plan.steps, plan.candidates_seen)
    if request.config.imports_qat:
        return _Decided(choices, "QAT scales")
    if prepared.is_random or request.config.uses_random_data:  # no trial could tell plans apart
        choices = equalize_all(quantizer, choices) if request.overrides.equalize else choices
        return _Decided(apply_structural_rules(quantizer, choices, prepared.workload), "no search")
    if plan := earlier_plan(request, job):
        how = f"replayed {shown(request.files.plan)}"
        return _Decided(plan.choices, how, plan.steps, plan.candidates_seen)
    try:
        return _search(
            request, finder, prepared, make_trials(request, finder, prepared, quantizer), choices
        )
    except RuntimeRefusal:
        if not request.own_runtime:
            raise
    trials = make_trials(request, finder, prepared, quantizer, in_own_runtime=False)
    return _search(request, finder, prepared, trials, choices)  # the report tells of a refusal


def _search(
    request: Request, finder: TaskFinder, prepared: Prepared, trials: Trials, choices: Choices
) -> _Decided:
    task, quantizer = finder.task, trials.quantizer
    if prepared.effort == "fast":
        choices = fast_choices(trials, request.aim, choices)
        quantizer.forget_trial_statistics()
        return _Decided(choices, "by rule", trials.steps)
    goal = request.aim.goal(task.decisions, task.limits)
    choices = Search(trials, request.aim, goal).run(choices)
    quantizer.forget_trial_statistics()
    tried = trials.steps[1:]
    how = f"kept {sum(step.kept for step in tried)} of {len(tried)} ideas"
    return _Decided(
        choices, how, trials.steps, len(trials.counted_candidates) * bool(task.labelled)
    )


def _qat_warnings(prepared: Prepared, plan: Plan) -> list[str]:
    """Count what a QAT import could not keep."""
    trained = {tensor.scale for tensor in prepared.qat_tensors.values()}
    layers = [name for name in find_layers(prepared.model) if plan.nodes[name].precision == "int8"]
    findings = {
        "tensor(s) have no trained scale, and were calibrated": [
            name for name, tensor in plan.tensors.items() if tensor.source == "measured"
        ],
        f"trained scale(s) break the rules of {plan.target}, and were widened": [
            n for n, t in plan.tensors.items() if t.source == "loaded" and t.scale not in trained
        ],
        "layer(s) have no trained 8-bit weights that the target takes, and were rounded anew": [
            name for name in layers if name not in plan.choices.loaded_weights
        ],
    }
    return [f"{len(names)} {text}, first {names[0]}." for text, names in findings.items() if names]
