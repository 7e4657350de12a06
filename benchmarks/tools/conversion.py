"""One measured conversion."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cache import ModelFolder
from benchmarks.files import remove
from benchmarks.models.catalog import Benchmark
from benchmarks.tools.catalog import Tool
from benchmarks.tools.folding import fold

REPOSITORY_ROOT = Path(__file__).parents[2]
QUANTLINE_WROTE_A_POOR_MODEL = 3


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory_bytes: int


@dataclass
class Conversion:
    seconds: float  # the whole process, start-up and imports included
    peak_bytes: int
    failure: str | None = None
    verdict: str | None = None
    integer_mac_share: float | None = None
    violations: int | None = None
    missed_limits: int | None = None
    reported_kept: float | None = None  # estimated, in percent
    reported_db: float | None = None
    reported_interval_db: list[float] | None = None


def convert(tool: Tool, folder: ModelFolder, benchmark: Benchmark, limits: Limits) -> Conversion:
    if tool.is_peer and not folder.folded_model.exists():
        fold(folder.float_model, folder.folded_model)
    output, log = tool.output(folder), folder.log(tool.name)
    report = output.with_name(f"{output.stem}_report.json")
    # A saved plan would be replayed, which would leave the search out of the time.
    for earlier in output, report, output.with_name(f"{output.stem}_plan.json"):
        remove(earlier)

    figures = json.loads(supervise(tool.command(folder, benchmark), limits, log))
    conversion = Conversion(figures["seconds"], figures["peak_bytes"])
    status = figures["exit_status"]
    if status != 0 and (tool.is_peer or status != QUANTLINE_WROTE_A_POOR_MODEL):
        conversion.failure = figures["stopped_because"] or cause_of_failure(status, log)
    elif not output.exists():
        conversion.failure = f"wrote no model; see {log.name}"
    elif report.exists():
        summary = json.loads(report.read_text(encoding="utf-8"))
        conversion.verdict = summary.get("verdict")
        conversion.integer_mac_share = summary.get("integer_mac_share")
        conversion.reported_db = summary["outputs"][0]["sqnr_db"]
        conversion.reported_interval_db = summary["outputs"][0]["sqnr_interval_db"]
        conversion.missed_limits = len(summary["missed_limits"]) or None
        conversion.reported_kept = (summary["task"] or {}).get("estimate")
        conversion.violations = len(summary["violations"])
    return conversion


def supervise(command: list[str], limits: Limits, log: Path) -> bytes:
    supervisor = [sys.executable, "-m", "benchmarks.tools.supervisor"]
    supervisor += [str(limits.seconds), str(limits.memory_bytes), *command]
    with (
        log.open("wb") as stream,
        subprocess.Popen(
            supervisor, stdout=subprocess.PIPE, stderr=stream, cwd=REPOSITORY_ROOT
        ) as process,
    ):
        try:
            return process.communicate()[0]
        finally:
            process.terminate()  # on an interruption, this ends the conversion too


def cause_of_failure(status: int, log: Path) -> str:
    if status < 0:
        return f"killed by signal {-status}; see {log.name}"
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()
    return f"exit {status}: {lines[-1][:200] if lines else 'no message'}; see {log.name}"
