"""The models that a table compares, each converted in a process of its own."""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.cache import ModelFolder
from benchmarks.files import remove
from benchmarks.stepwise.catalog import CONFIG_FILE, WORKING_DIR
from benchmarks.tools.conversion import (
    QUANTLINE_WROTE_A_POOR_MODEL,
    Limits,
    cause_of_failure,
    supervise,
)


@dataclass
class Entry:
    tool: str
    path: Path
    failure: str | None = None
    conversion: dict[str, str] = field(default_factory=dict)  # cells of its row


def quantline_entries(folder: ModelFolder, limits: Limits) -> list[Entry]:
    """The standard model, and the compiled one, which may use onnxruntime's own operators."""
    output = folder.root / WORKING_DIR
    remove(output)  # saved stages would be left out of the time
    standard = Entry("quantline", output / "model_quantized_model.onnx")
    _convert(standard, ["quantline", "convert", folder.root / CONFIG_FILE], folder, limits)
    if standard.failure:
        return [standard]
    report = json.loads((output / "model_report.json").read_text(encoding="utf-8"))
    slices = [one["worst_slice"] for one in report["outputs"] if one["judged"]]
    reported = [one["sqnr_db"] for one in slices if one and one["sqnr_db"] is not None]
    standard.conversion["Reported dB"] = f"{min(reported):.1f}" if reported else ""
    standard.conversion["Verdict"] = report["verdict"]
    return [standard, Entry("quantline-compiled", output / "compiled" / "model.onnx")]


def peer_entry(peer: str, folder: ModelFolder, limits: Limits) -> Entry:
    entry = Entry(peer, folder.quantized_model(peer))
    arguments = ["benchmarks.stepwise.peers", peer, folder.float_model, entry.path]
    _convert(entry, arguments, folder, limits)
    return entry


def _convert(
    entry: Entry, arguments: list[str | Path], folder: ModelFolder, limits: Limits
) -> None:
    print(f"{folder.root.name}: converting with {entry.tool}", flush=True)
    log = folder.log(entry.tool)
    figures = json.loads(supervise([sys.executable, "-m", *map(str, arguments)], limits, log))
    entry.conversion["Convert s"] = f"{figures['seconds']:.1f}"
    entry.conversion["Peak GB"] = f"{figures['peak_bytes'] / 1e9:.2f}"
    if figures["exit_status"] not in (0, QUANTLINE_WROTE_A_POOR_MODEL):
        entry.failure = figures["stopped_because"] or cause_of_failure(figures["exit_status"], log)
