"""A comparison as JSON, and as a table."""

import json
import math
from collections import Counter
from dataclasses import asdict

from rich.console import Console
from rich.table import Table

from quantline.metrics.similarity.folders import Comparison, Scores
from quantline.report.console import literal, print_block, print_labelled

_COLUMNS = {
    "cosine": ("Cosine", ".6f"),
    "l2": ("L2", ".6g"),
    "psnr": ("PSNR dB", ".2f"),
    "ssim": ("SSIM", ".4f"),
    "vmaf": ("VMAF", ".2f"),
}
_IDENTICAL_DB = 999.0  # JSON has no infinity, and null would read as "not measured"


def as_json(comparison: Comparison) -> str:
    def finite(scores: Scores) -> Scores:
        return {m: _IDENTICAL_DB if value == math.inf else value for m, value in scores.items()}

    content = {
        "files": [
            {"name": pair.name, **finite(pair.scores), "absent": pair.absent}
            for pair in comparison.files
        ],
        "mean": finite(comparison.mean),
        "worst": finite(comparison.worst),
        "only_in_folder1": comparison.only_in_folder1,
        "only_in_folder2": comparison.only_in_folder2,
        "skipped": [*map(asdict, comparison.skipped)],
    }
    return json.dumps(content, indent=1, allow_nan=False)


def print_comparison(console: Console, comparison: Comparison) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column("File", overflow="fold")
    for header, _ in _COLUMNS.values():
        table.add_column(header, justify="right", no_wrap=True)
    for pair in comparison.files:
        table.add_row(literal(pair.name), *_cells(pair.scores))
    table.add_row()
    table.add_row(f"Mean of {len(comparison.files)}", *_cells(comparison.mean), style="bold")
    table.add_row("Worst", *_cells(comparison.worst), style="bold")
    print_block(console, table)
    absent = Counter(item for pair in comparison.files for item in pair.absent.items())
    notes = [f"No {m.upper()} for {count} file(s), as {why}." for (m, why), count in absent.items()]
    identical = sum(pair.scores["psnr"] == math.inf for pair in comparison.files)
    if 0 < identical < len(comparison.files):
        notes.append(f"The mean PSNR leaves out {identical} identical pair(s).")
    print_labelled(console, "Note", "yellow", notes)
    print_labelled(console, "Only in folder 1", "yellow", comparison.only_in_folder1)
    print_labelled(console, "Only in folder 2", "yellow", comparison.only_in_folder2)
    print_labelled(console, "Skipped", "yellow", [item.reason for item in comparison.skipped])


def _cells(scores: Scores) -> list[str]:
    return ["–" if scores[m] is None else format(scores[m], f) for m, (_, f) in _COLUMNS.items()]
