"""report: the verdict, the evaluation, `_report.json` and `_report.html`."""

import platform

from quantline.files import shown, write_atomically
from quantline.report.page import render_page
from quantline.report.schema import Report
from quantline.verify.verdict import judge
from quantline.workflow.cache import Outcome, versions
from quantline.workflow.evaluate import evaluate_job, missed_drop
from quantline.workflow.request import Job


def report(job: Job) -> Outcome:
    evaluation = evaluate_job(job)
    missed = missed_drop(evaluation, job.config) if evaluation else []
    judgement = judge(job.measurements, job.config, job.warnings, job.is_external, job.is_random)
    judgement.missed_limits += missed
    judgement.warnings += evaluation.warnings if evaluation else []
    job.report = Report(
        **dict(judgement),
        **dict(job.measurements),
        evaluation=evaluation,
        target=job.target.name,
        target_note=job.target.note,
        model=job.files.quantized.name,
        stages=list(job.times),
        versions=versions() | {"python": platform.python_version()},
        config=job.config.model_dump(mode="json"),
    )
    write_atomically(job.files.report, job.report.model_dump_json(indent=1))
    write_atomically(job.files.page, render_page(job.report))
    added = judgement.warnings[len(job.warnings) :]
    return Outcome(summary=f"{shown(job.files.report)} and .html", warnings=added)
