"""Runs the stages in order, and times and logs each. All three doors come through here."""

import errno
import logging
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from quantline.config.schema import Config
from quantline.data.archive import Archives
from quantline.errors import QuantlineError, did_you_mean
from quantline.files import is_tflite, unwritable
from quantline.memory import release_memory
from quantline.parallel import sharing_cores
from quantline.progress import Progress
from quantline.report.result import Result
from quantline.report.schema import Report, StageTime
from quantline.verify.device import DeviceFindings
from quantline.verify.results import Measurements
from quantline.workflow.cache import Outcome, StageCache
from quantline.workflow.calibrate import Calibrated, calibrate
from quantline.workflow.check import check
from quantline.workflow.compile import compile
from quantline.workflow.files import OutputFiles
from quantline.workflow.lock import holding
from quantline.workflow.log import logging_to
from quantline.workflow.prepare import Prepared, prepare
from quantline.workflow.preprocess import Preprocessed
from quantline.workflow.quantize import Quantized, quantize
from quantline.workflow.report import report
from quantline.workflow.request import Context, Request
from quantline.workflow.task import TaskFinder, preprocess_for_task
from quantline.workflow.verify import verify
from quantline.workflow.verify_external import verify_external
from quantline.workflow.verify_tflite import verify_tflite

_LOG = logging.getLogger(__name__)
_Given = ParamSpec("_Given")
_Value = TypeVar("_Value")
# Each stage, and the property of `Run` that holds its value.
STAGES = {
    "check": "request",
    "preprocess": "preprocessed",
    "prepare": "prepared",
    "calibrate": "calibrated",
    "quantize": "quantized",
    "verify": "measured",
    "compile": "compiled",
    "report": "report",
}
_FOR_EXTERNAL_MODELS = ("check", "preprocess", "verify", "report")
_NEED_NO_WORKING_DIR = ("check", "preprocess")


class Run:
    """One pass through the stages. Each runs once, on the values of the stages before it."""

    def __init__(
        self,
        context: Context,
        config: Config,
        warnings: Iterable[str],
        files: OutputFiles,
        is_external: bool,
    ) -> None:
        self.context, self.warnings = context, list(warnings)
        self.times: dict[str, StageTime] = {}
        self._config, self.files, self._is_external = config, files, is_external

    def until(self, last: str) -> Result:
        """Run the stages up to `last`, holding the working folder's lock and writing its log."""
        if last not in STAGES:
            raise QuantlineError(
                f"There is no stage {last!r}.{did_you_mean(last, STAGES)} "
                f"Use one of: {', '.join(STAGES)}."
            )
        files, writes = self.files, last not in _NEED_NO_WORKING_DIR and not self._is_external
        with (
            holding(files, self.context.progress) if writes else nullcontext(),
            logging_to(files.log if writes else None, self._config.model_parameters.log_level),
        ):
            _LOG.info("Config: %s", self._config.model_dump_json(exclude_defaults=True))
            for warning in self.warnings:
                _LOG.warning("%s", warning)
            for name in list(STAGES)[: list(STAGES).index(last) + 1]:
                if name in _FOR_EXTERNAL_MODELS or not self._is_external:
                    getattr(self, STAGES[name])
            if written := self.report if last == "report" else None:
                _LOG.info("Verdict: %s (%s)", written.verdict, written.verdict_reason)
        model_path = files.quantized if "quantize" in self.times else None
        return Result(model_path, files.report if written else None, written, tuple(self.warnings))

    @cached_property
    def request(self) -> Request:
        return self.stage("check", check, self._config, self.files, self._is_external)

    @cached_property
    def task(self) -> TaskFinder:
        return self.stage("preprocess", preprocess_for_task, self.request)

    @property
    def preprocessed(self) -> Preprocessed:
        return self.task.data

    @cached_property
    def prepared(self) -> Prepared:
        return self.stage("prepare", prepare, self.request, self.preprocessed)

    @cached_property
    def calibrated(self) -> Calibrated:
        return self.stage("calibrate", calibrate, self.request, self.prepared)

    @cached_property
    def quantized(self) -> Quantized:
        return self.stage(
            "quantize", quantize, self.request, self.task, self.prepared, self.calibrated
        )

    @cached_property
    def measured(self) -> Measurements:
        if self._is_external:
            function = verify_tflite if is_tflite(self.files.quantized) else verify_external
            return self.stage("verify", function, self.request, self.task)
        return self.stage(
            "verify",
            verify,
            self.request,
            self.task,
            self.prepared,
            self.calibrated,
            self.quantized,
        )

    @cached_property
    def compiled(self) -> DeviceFindings | None:
        return self.stage("compile", compile, self.request, self.task, self.prepared)

    @cached_property
    def report(self) -> Report:
        measured, prepared = self.measured, None if self._is_external else self.prepared
        if prepared and self.compiled:
            measured = self.compiled.applied_to(measured)
        so_far = tuple(self.warnings), tuple(self.times.values())
        return self.stage("report", report, self.request, prepared, measured, *so_far)

    def stage(
        self,
        name: str,
        function: Callable[Concatenate[Context, _Given], tuple[_Value, Outcome]],
        *given: _Given.args,
        **named: _Given.kwargs,
    ) -> _Value:
        """Run one stage, tell the user of its outcome, and return its value."""
        progress, archives = self.context.progress, self.context.archives
        progress.stage_started(name)
        start = time.perf_counter()
        try:
            with sharing_cores():
                value, outcome = function(self.context, *given, **named)
        except QuantlineError as error:
            raise QuantlineError(archives.as_named(str(error))) from error
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise unwritable(Path(error.filename or tempfile.gettempdir()), error) from error
        if time.perf_counter() - start > 1:  # a quick stage left too little to pay for this
            release_memory()
        seconds = time.perf_counter() - start
        self.times[name] = StageTime(name=name, seconds=seconds, cached=outcome.cached)
        _LOG.info("%s, %.2f s%s: %s", name, seconds, ", cached" * outcome.cached, outcome.summary)
        for warning in map(archives.as_named, outcome.warnings):
            self.warnings.append(warning)
            _LOG.warning("%s", warning)
        progress.stage_finished(name, seconds, outcome.summary, outcome.cached)
        return value


@contextmanager
def new_run(
    config: Config,
    warnings: Iterable[str],
    progress: Progress,
    files: OutputFiles | None = None,
    *,
    force: bool = False,
    is_external: bool = False,
) -> Iterator[Run]:
    """Start a run, by default in the config's working folder. Zips stay unpacked for the block."""
    settings = config.model_parameters
    files = files or OutputFiles.under(settings.working_dir, settings.output_model_file_prefix)
    with Archives() as archives:
        cache = StageCache(files.records, force, settings.custom_op_library)
        yield Run(Context(progress, cache, archives), config, warnings, files, is_external)
