"""Runs the stages in order, timing and logging each."""

import errno
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from quantline.config.schema import Config
from quantline.errors import QuantlineError, did_you_mean
from quantline.files import unwritable
from quantline.memory import release_memory
from quantline.progress import Progress
from quantline.report.schema import StageTime
from quantline.runtime.onnxruntime import operator_libraries
from quantline.workflow.cache import Outcome, StageCache
from quantline.workflow.calibrate import calibrate
from quantline.workflow.check import check
from quantline.workflow.compile import compile
from quantline.workflow.files import OutputFiles
from quantline.workflow.lock import holding
from quantline.workflow.log import logging_to
from quantline.workflow.prepare import prepare
from quantline.workflow.preprocess import preprocess
from quantline.workflow.quantize import quantize
from quantline.workflow.report import report
from quantline.workflow.request import Job
from quantline.workflow.verify import verify
from quantline.workflow.verify_external import verify_foreign

_LOG = logging.getLogger(__name__)

STAGES: dict[str, Callable[[Job], Outcome]] = {
    stage.__name__: stage
    for stage in (check, preprocess, prepare, calibrate, quantize, verify, compile, report)
}
_NEED_NO_WORKING_DIR = ("check", "preprocess")


def run_stages(
    config: Config,
    warnings: list[str],
    files: OutputFiles,
    progress: Progress,
    until: str = "report",
    force: bool = False,
) -> Job:
    if until not in STAGES:
        raise QuantlineError(
            f"There is no stage {until!r}.{did_you_mean(until, STAGES)} "
            f"Use one of: {', '.join(STAGES)}."
        )
    cache = StageCache(files.records, force, config.model_parameters.custom_op_library)
    job = Job(config, files, progress, cache, list(warnings))
    with _surroundings(job, writes=until not in _NEED_NO_WORKING_DIR):
        _LOG.info("Config: %s", config.model_dump_json(exclude_defaults=True))
        for warning in warnings:
            _LOG.warning("%s", warning)
        for name, stage in STAGES.items():
            _run_stage(job, name, stage)
            if name == until:
                break
        if job.report:
            _LOG.info("Verdict: %s (%s)", job.report.verdict, job.report.verdict_reason)
    return job


def run_foreign(config: Config, warnings: list[str], files: OutputFiles, progress: Progress) -> Job:
    """`files.quantized` is another tool's model. Only the report is written."""
    job = Job(
        config,
        files,
        progress,
        StageCache(files.records, force=True),
        list(warnings),
        is_external=True,
    )
    stages = {"check": check, "preprocess": preprocess, "verify": verify_foreign, "report": report}
    with _surroundings(job, writes=False):
        for name, stage in stages.items():
            _run_stage(job, name, stage)
    return job


@contextmanager
def _surroundings(job: Job, writes: bool) -> Iterator[None]:
    settings = job.config.model_parameters
    with (
        closing(job.archives),
        operator_libraries(settings.custom_op_library),
        holding(job.files, job.progress) if writes else nullcontext(),
        logging_to(job.files.log if writes else None, settings.log_level),
    ):
        yield


def _run_stage(job: Job, name: str, stage: Callable[[Job], Outcome]) -> None:
    job.progress.stage_started(name)
    start = time.perf_counter()
    try:
        outcome = stage(job)
    except QuantlineError as error:
        raise QuantlineError(job.archives.as_named(str(error))) from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise unwritable(Path(error.filename or tempfile.gettempdir()), error) from error
    if time.perf_counter() - start > 1:  # a quick stage left too little to pay for this
        release_memory()
    warnings = list(map(job.archives.as_named, outcome.warnings))
    seconds = time.perf_counter() - start
    job.times.append(StageTime(name=name, seconds=seconds, cached=outcome.cached))
    job.warnings += warnings
    _LOG.info("%s, %.2f s%s: %s", name, seconds, ", cached" * outcome.cached, outcome.summary)
    for warning in warnings:
        _LOG.warning("%s", warning)
    job.progress.stage_finished(name, seconds, outcome.summary, outcome.cached)
