"""Runs the stages in order, and times and logs each. All three doors come through here."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import Concatenate, ParamSpec, TypeVar

from quantline.config.plugins import forget_modules
from quantline.config.schema import Config
from quantline.data.archive import Archives
from quantline.errors import QuantlineError, did_you_mean
from quantline.files import is_tflite, naming_paths, shown
from quantline.memory import release_memory, within_memory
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
from quantline.workflow.preprocess import Preprocessed, sample_names
from quantline.workflow.quantize import Quantized, quantize
from quantline.workflow.report import report
from quantline.workflow.request import Context, Request
from quantline.workflow.stale import Ledger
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
        ledger: Ledger | None,
    ) -> None:
        self.context, self.warnings = context, list(warnings)
        self.times: dict[str, StageTime] = {}
        self._config, self.files, self._is_external = config, files, is_external
        self._ledger = ledger

    def validate(self, last: str) -> list[str]:
        """Run `check`, or `preprocess` too, and return the warnings. No output is touched."""
        with logging_to(None, self._config.model_parameters.log_level):
            self._reach(last)
        return self.warnings

    def until(self, last: str) -> Result:
        """Run the stages up to `last`, holding the working folder's lock and writing its log."""
        if last not in STAGES:
            raise QuantlineError(
                f"There is no stage {last!r}.{did_you_mean(last, STAGES)} "
                f"Use one of: {', '.join(STAGES)}."
            )
        files = self.files
        has_earlier = self._ledger is not None and files.records.is_dir()
        writes = (has_earlier or last not in _NEED_NO_WORKING_DIR) and not self._is_external
        with (
            holding(files, self.context.progress) if writes else nullcontext(),
            logging_to(files.log if writes else None, self._config.model_parameters.log_level),
        ):
            _LOG.info("Config: %s", self._config.model_dump_json(exclude_defaults=True))
            for warning in self.warnings:
                _LOG.warning("%s", warning)
            try:
                self._reach(last)
            except BaseException:
                # Input that is refused before any work leaves the earlier outputs as they are.
                if writes and "preprocess" in self.times:
                    with suppress(OSError, QuantlineError):  # the first error is the one to tell
                        self._remove_stale(after_failure=True)
                raise
            if writes:
                self._remove_stale()
            if written := self.report if last == "report" else None:
                _LOG.info("Verdict: %s (%s)", written.verdict, written.verdict_reason)
        model_path = files.quantized if "quantize" in self.times else None
        return Result(model_path, files.report if written else None, written, tuple(self.warnings))

    def _reach(self, last: str) -> None:
        for name in list(STAGES)[: list(STAGES).index(last) + 1]:
            if name in _FOR_EXTERNAL_MODELS or not self._is_external:
                getattr(self, STAGES[name])

    def _remove_stale(self, after_failure: bool = False) -> None:
        removed = self._ledger.remove_stale(after_failure) if self._ledger else []
        folder = self.files.quantized.parent
        names = dict.fromkeys(path.relative_to(folder).parts[0] for path in removed)
        if listed := ", ".join(name for name in names if not name.startswith(".")):
            note = f"Removed from {shown(folder)}, as made from other inputs or settings: {listed}."
            _LOG.info("%s", note)
            self.context.progress.note(note)

    @cached_property
    def request(self) -> Request:
        return self.stage("check", check, self._config, self.files, self._is_external)

    @cached_property
    def task(self) -> TaskFinder:
        finder = self.stage("preprocess", preprocess_for_task, self.request)
        if self._ledger:
            self._ledger.samples = finder.data.samples
        return finder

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
        context, progress, archives = self.context, self.context.progress, self.context.archives
        if name == "verify":  # its findings name samples
            names = sample_names(self.preprocessed.samples)
            context = replace(context, cache=replace(context.cache, also_reads=names))
        progress.stage_started(name)
        start = time.perf_counter()
        try:
            with naming_paths(), within_memory(), sharing_cores():
                value, outcome = function(context, *given, **named)
        except QuantlineError as error:
            raise QuantlineError(archives.as_named(str(error))) from error
        if self._ledger:
            self._ledger.confirm(name)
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
    as_written: Config | None = None,
) -> Iterator[Run]:
    """Start a run, by default in the config's working folder. Zips stay unpacked for the block.

    A command that drops keys from the user's config also passes it `as_written`.
    """
    settings = config.model_parameters
    files = files or OutputFiles.under(settings.working_dir, settings.output_model_file_prefix)
    forget_modules()
    with Archives() as archives, naming_paths(), within_memory():
        plan = config.quantization_parameters.plan
        if plan and plan.resolve() == files.plan.resolve():  # an input is never replaced
            files = replace(files, plan=files.records / "replayed_plan.json")
        cache = StageCache(files.records, force, settings.custom_op_library)
        is_kept = files.in_working_dir and not is_external
        ledger = Ledger(as_written or config, files, cache) if is_kept else None
        yield Run(Context(progress, cache, archives), config, warnings, files, is_external, ledger)
