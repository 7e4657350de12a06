"""report: the verdict, and `_report.json`."""

import platform

from quantline.files import shown, write_atomically
from quantline.report.judge import judge
from quantline.report.schema import Report
from quantline.stages.cache import Outcome, versions
from quantline.stages.job import Job


def report(job: Job) -> Outcome:
    judgement = judge(job.measurements, job.config, job.warnings)
    job.report = Report(
        **dict(judgement),
        **dict(job.measurements),
        target=job.target.name,
        target_note=job.target.note,
        model=job.files.quantized.name,
        stages=list(job.times),
        versions=versions() | {"python": platform.python_version()},
        config=job.config.model_dump(mode="json"),
    )
    write_atomically(job.files.report, job.report.model_dump_json(indent=1))
    added = judgement.warnings[len(job.warnings) :]
    return Outcome(summary=shown(job.files.report), warnings=added)
