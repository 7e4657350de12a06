"""The explore stage: measures plans from the fastest to the most accurate, and saves each."""

import os
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantline.files import printable, write_atomically
from quantline.graph.io import runnable
from quantline.metrics.evaluator import Candidate, Evaluator
from quantline.metrics.figures import Evaluation
from quantline.metrics.outputs import OutputErrors
from quantline.metrics.selections import find_selections
from quantline.metrics.tasks.agreement import Agreement
from quantline.metrics.tasks.base import Task
from quantline.metrics.tasks.decisions import Decisions, felt_by
from quantline.quantize.plan import Choices
from quantline.quantize.saved_plan import graph_digest
from quantline.report import task_text
from quantline.report.page import render_tradeoff
from quantline.report.tradeoff import Point, Tradeoff
from quantline.runtime.host import cpu_name
from quantline.search.loop import Search
from quantline.search.tradeoff import tradeoff_plans
from quantline.search.trials import Trials
from quantline.verify.decisions import held_out_decisions
from quantline.verify.verdict import verdict_of
from quantline.verify.verifier import output_report, worst_db
from quantline.workflow.cache import Outcome
from quantline.workflow.calibrate import Calibrated
from quantline.workflow.evaluation_data import open_evaluation_data
from quantline.workflow.export import float_reference
from quantline.workflow.prepare import Prepared
from quantline.workflow.quantize import earlier_plan, job_digest, make_trials, open_quantizer
from quantline.workflow.request import Context, Request
from quantline.workflow.task import EXAMPLES, TaskFinder, metric_for
from quantline.workflow.work import work_of


def explore(
    context: Context,
    request: Request,
    finder: TaskFinder,
    prepared: Prepared,
    calibrated: Calibrated,
) -> tuple[Tradeoff, Outcome]:
    with open_quantizer(context, request, prepared, calibrated) as quantizer:
        trials = make_trials(request, finder, prepared, quantizer)
        return _explore(context, request, finder, prepared, calibrated, trials)


def _explore(
    context: Context,
    request: Request,
    finder: TaskFinder,
    prepared: Prepared,
    calibrated: Calibrated,
    trials: Trials,
) -> tuple[Tradeoff, Outcome]:
    task, files, aim = finder.task, request.files, request.aim
    search = Search(trials, aim, aim.goal(task.decisions, task.limits))
    chosen = search.run(calibrated.choices)
    converted = earlier_plan(request, job_digest(context, request, finder, prepared, calibrated))
    chosen = converted.choices if converted else chosen
    plans = tradeoff_plans(search.options, chosen)

    surveyor = _Surveyor(context, request, finder, prepared, trials)
    found = [(choices, *surveyor.measure(choices, choices.key == chosen.key)) for choices in plans]
    is_timed = trials.quantizer.target.runs_here
    found.sort(key=lambda row: -row[1].speedup if is_timed else trials.estimated_cost(row[0]))
    files.remove_tradeoff()
    seen = len(trials.counted_candidates) * bool(task.labelled)
    for number, (choices, point, _) in enumerate(found, 1):
        path = files.tradeoff_plan(number)
        point.plan = path.relative_to(files.tradeoff.parent).as_posix()
        plan = trials.quantizer.draft(choices).plan.but(
            effort=prepared.effort,
            graph=graph_digest(prepared.model, choices),
            candidates_seen=seen,
        )
        write_atomically(path, plan.model_dump_json(indent=1))
    evaluation = found[0][2]
    figure = evaluation.task
    measure = f"{figure.decisions} kept" if figure else _first_figure_name(evaluation)
    notes = _notes(request, evaluation, measure, is_timed, files.tradeoff_plan(1))
    tradeoff = Tradeoff(
        model=printable(request.config.model_parameters.onnx_model.name),
        target=request.target.name,
        metric=figure.metric if figure else None,
        measure=measure,
        is_timed=is_timed,
        notes=list(map(printable, notes)),
        points=[point for _, point, _ in found],
    )
    write_atomically(files.tradeoff, tradeoff.model_dump_json(indent=1))
    write_atomically(files.tradeoff_page, render_tradeoff(tradeoff))
    return tradeoff, Outcome(summary=f"{len(found)} points")


class _Surveyor:
    """Measures plans on samples that chose none of them: those of `data_dir`, or the report's."""

    def __init__(
        self,
        context: Context,
        request: Request,
        finder: TaskFinder,
        prepared: Prepared,
        trials: Trials,
    ) -> None:
        self._request, self._prepared, self._trials = request, prepared, trials
        self._evaluator = Evaluator(request.runtime, float_reference(request), context.progress)
        self._decisions = finder.task.for_calibration_samples
        self._evaluate = self._evaluation(context, request)

    def measure(self, choices: Choices, is_chosen: bool) -> tuple[Point, Evaluation]:
        prepared, trials, decisions = self._prepared, self._trials, self._decisions
        model, nodes = trials.model_of(choices), trials.quantizer.place(choices)
        content, integer_nodes = runnable(model), {n for n in nodes if nodes[n].is_integer}
        work = work_of(self._request, model, prepared.workload.feed, integer_nodes)
        candidate = Candidate(lambda: content, key=choices.key, is_ours=True)
        metric = OutputErrors(find_selections(prepared.model), felt_by(decisions))
        errors = self._evaluator.score(
            replace(candidate, key=None), prepared.samples.report, metric
        )
        outputs = [output_report(error, decisions) for error in errors]
        evaluation = self._evaluate(candidate)
        task, figures = evaluation.task, evaluation.figures
        agreement, interval = 100.0, (0.0, 100.0)  # with nothing to count, nothing was lost
        if task:
            agreement, interval = task.agreement, task.interval
        elif figures:
            agreement, interval = figures[0].value, figures[0].interval
        # Timed anew, since the search's timings picked the points and may have been lucky.
        timing = self._evaluator.timing(
            candidate, self._evaluator.reference, prepared.workload.feed
        )
        point = Point(
            plan="",
            description=trials.described(choices),
            chosen=is_chosen,
            agreement=agreement,
            interval=interval,
            estimate=task.estimate if task else None,
            sqnr_db=worst_db(outputs),
            verdict=verdict_of(outputs, task)[0],
            speedup=timing.speedup,
            size_mb=trials.size_bytes(choices) / 1e6,
            integer_mac_share=work.integer_share,
        )
        return point, evaluation

    def _evaluation(self, context: Context, request: Request) -> Callable[[Candidate], Evaluation]:
        config, prepared, evaluator = request.config, self._prepared, self._evaluator
        split, inputs = prepared.samples, prepared.data.inputs
        decisions: Decisions[Any] | None = self._decisions
        if decisions and not config.evaluation_parameters.data_dir:
            macs = prepared.workload.total
            return lambda model: held_out_decisions(evaluator, model, decisions, split, macs)
        data = open_evaluation_data(context, request, inputs) if config.value("data_dir") else None
        batch = config.input_parameters.input_batch
        samples = data.dataset.samples(data.items, batch) if data else split.report
        examples = [(item, found) for item, found, _ in evaluator.infer(None, samples[:EXAMPLES])]
        task = Task(config, inputs, examples)
        metric = metric_for(replace(task, truth=data.truth)) if data else Agreement(task.kinds)
        return lambda model: evaluator.score(
            replace(model, key=None), samples, metric, "evaluating"
        )


def _first_figure_name(evaluation: Evaluation) -> str:
    names = [figure.name.removesuffix(" (%)") for figure in evaluation.figures]
    return names[0] if names else "decisions kept, of which the samples hold none"


def _notes(
    request: Request, evaluation: Evaluation, measure: str, is_timed: bool, first_plan: Path
) -> list[str]:
    task = evaluation.task
    samples = task_text.samples(task) if task else f"{evaluation.samples} sample(s)"
    notes = [f"Agreement is the share of {measure}" if task else f"Agreement is: {measure}"]
    notes[0] += f", on {samples}."
    if task and task.estimate is not None:
        notes.append(
            "The estimate goes by how near each decision came to changing. "
            "Set data_dir to count on more samples."
        )
    notes += task_text.remarks(task and task.model_copy(update={"estimate": None}), None)
    elsewhere = "" if is_timed else f", which says nothing about {request.target.name}"
    notes.append(f"Speed-ups are in onnxruntime on 1 thread of {cpu_name()}{elsewhere}.")
    # `--set` reads a relative path from the config's folder.
    setting = shlex.quote(f"plan={os.path.relpath(first_plan, request.config.folder)}")
    return [*notes, f"To build a point, convert with --set {setting} or the like."]
