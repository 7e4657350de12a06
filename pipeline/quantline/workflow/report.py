"""The report stage: gives the verdict, and writes `_report.json` and `_report.html`."""

import platform
from collections.abc import Sequence

from quantline.files import shown, write_atomically
from quantline.report.page import render_page
from quantline.report.schema import Report, StageTime
from quantline.verify.results import Measurements
from quantline.verify.verdict import judge
from quantline.workflow.cache import Outcome, versions
from quantline.workflow.evaluate import evaluate
from quantline.workflow.prepare import Prepared
from quantline.workflow.request import Context, Request
from quantline.workflow.spelling import spelled_out


def report(
    context: Context,
    request: Request,
    prepared: Prepared | None,
    measured: Measurements,
    warnings: Sequence[str],
    times: Sequence[StageTime],
) -> tuple[Report, Outcome]:
    """`warnings` and `times` are the earlier stages'. Another tool's model has no `prepared`."""
    config, files, evaluation = request.config, request.files, None
    if prepared and config.evaluation_parameters.data_dir:
        evaluation, _ = evaluate(context, request, prepared, warnings)
    if evaluation and (evaluation.task or config.quantization_parameters.min_agreement):
        measured = measured.model_copy(update={"task": evaluation.task, "changed_samples": []})
    if is_random := bool(prepared and prepared.is_random):
        config = config.but(effort="fast")
    batch = prepared.data.batch if prepared else 1
    judgement = judge(
        measured,
        evaluation,
        config,
        request.is_external,
        is_random,
        request.target.integer_only,
        batch,
    )
    added = judgement.warnings + (evaluation.warnings if evaluation else [])
    judgement.warnings = [*warnings, *added]
    written = Report(
        **dict(judgement),
        **dict(measured),
        evaluation=evaluation,
        target=request.target.name,
        target_note=request.target.note,
        model=files.quantized.name,
        stages=list(times),
        versions=versions() | {"python": platform.python_version()},
        config=config.model_dump(mode="json"),
    )
    written = spelled_out(written)
    write_atomically(files.report, written.model_dump_json(indent=1))
    write_atomically(files.page, render_page(written))
    return written, Outcome(summary=f"{shown(files.report)} and .html", warnings=added)
