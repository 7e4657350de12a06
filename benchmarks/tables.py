"""Results as Markdown, padded so that the same text reads well in a terminal."""

from collections.abc import Iterator

from benchmarks.folders import THREADS, FolderResult
from benchmarks.results import ModelResult, RunResult, ToolResult

REUSED_MARK = "†"
LEGEND = (
    "SQNR is that of the first output, against the float model, over all evaluation samples; "
    "Unpadded leaves out a text's padding positions. Top-1 is the share of labels met exactly. "
    "Latency is CPU time in stock onnxruntime on one thread, or in OpenVINO, against float there, "
    "for the tools so named. Conversion time and memory are those "
    "of the tool's whole process; the peers start from a model folded beforehand, untimed. "
    "Folders are timed by the wall clock on 1 and on 2 threads, and compared with the time that "
    "onnxruntime takes for the same model and for the float one."
)


def run_markdown(run: RunResult) -> str:
    sections = map(model_markdown, run.models)
    return "\n\n".join(["# Benchmark results", f"{run.started}. {run.machine}", LEGEND, *sections])


def model_markdown(model: ModelResult) -> str:
    introduction = (
        f"{model.float_bytes / 1e6:.1f} MB as float; {model.calibration_samples} calibration and "
        f"{model.evaluation_samples} evaluation samples. A decision is {model.decision}."
    )
    table = markdown_table([_row(result, model.other_shape) for result in model.tools])
    folders = model.folders and markdown_table([_folder_row(one, model) for one in model.folders])
    notes = "\n".join(f"- {note}" for note in _notes(model))
    return "\n\n".join(filter(None, [f"## {model.model}", introduction, table, notes, folders]))


def _row(result: ToolResult, other_shape: str | None) -> dict[str, str]:
    score, other, conversion = result.score, result.other_shape_score, result.conversion
    other_cell = f"{_cell(other.sqnr_db, '{:.1f}')} / {other.decisions_kept:.1%}" if other else ""
    return {
        "Tool": f"{result.tool} {REUSED_MARK}" if result.reused else result.tool,
        "SQNR dB": "failed" if result.failure else _cell(score and score.sqnr_db, "{:.1f}"),
        "Reported dB": _cell(conversion and conversion.reported_db, "{:.1f}"),
        "Its interval": _cell(
            conversion and conversion.reported_interval_db, "{0[0]:.1f} to {0[1]:.1f}"
        ),
        "Unpadded dB": _cell(score and score.unpadded_sqnr_db, "{:.1f}"),
        "Kept": _cell(score and score.decisions_kept, "{:.1%}"),
        "Estimated": _cell(conversion and conversion.reported_kept, "{:.1f}%"),
        "Top-1": _cell(score and score.top1, "{:.1%}"),
        f"At {other_shape}": "failed" if result.other_shape_failure else other_cell,
        "ms": _cell(result.milliseconds, "{:.1f}"),
        "Speed-up": _cell(result.speed_up, "{:.2f}×"),
        "Size": _cell(result.size_ratio, "{:.2f}"),
        "Convert s": _cell(conversion and conversion.seconds, "{:.1f}"),
        "Peak GB": _cell(conversion and conversion.peak_bytes / 1e9, "{:.2f}"),
        "Integer": _cell(conversion and conversion.integer_mac_share, "{:.0%}"),
        "Rules broken": _cell(conversion and conversion.violations, "{}"),
        "Limits missed": _cell(conversion and conversion.missed_limits, "{}"),
        "Verdict": _cell(conversion and conversion.verdict, "{}"),
    }


def _folder_row(result: FolderResult, model: ModelResult) -> dict[str, str]:
    score, own, peer = result.score, result.milliseconds, result.onnxruntime_milliseconds
    floats = model.folders[0].onnxruntime_milliseconds
    row = {
        "Folder for llvm": result.source,
        "Kernels": result.instructions or "failed",
        "SQNR dB": _cell(score and score.sqnr_db, "{:.1f}"),
        "Kept": _cell(score and score.decisions_kept, "{:.1%}"),
        "Size": _cell(result.size_ratio, "{:.2f}"),
        "Compile s": _cell(result.compile_seconds, "{:.1f}"),
    }
    for n in THREADS:
        row[f"ms on {n}"] = _cell(own.get(n), "{:.1f}")
        row[f"Of same on {n}"] = _cell(own.get(n) and own[n] / peer[n], "{:.2f}×")
        row[f"Of float on {n}"] = _cell(
            own.get(n) and floats.get(n) and own[n] / floats[n], "{:.2f}×"
        )
    return row


def _cell(value: object, template: str) -> str:
    return "" if value is None else template.format(value)


def markdown_table(rows: list[dict[str, str]]) -> str:
    """Columns that no row fills are left out."""
    columns = []
    for title in rows[0]:
        cells = [row[title] for row in rows]
        if any(cells):
            width = max(4, *map(len, [title, *cells]))
            pad, rule = (str.rjust, ":".rjust(width, "-")) if columns else (str.ljust, "-" * width)
            columns.append([pad(text, width) for text in (title, rule, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def _notes(model: ModelResult) -> Iterator[str]:
    for result in model.tools:
        if result.failure:
            yield f"{result.tool} failed: {one_line(result.failure)}"
        if result.other_shape_failure:
            cause = one_line(result.other_shape_failure)
            yield f"{result.tool} failed at {model.other_shape}: {cause}"
    for folder in model.folders:
        if folder.failure:
            yield f"The folder of {folder.source} failed: {one_line(folder.failure)}"
    if any(result.reused for result in model.tools):
        yield (
            f"{REUSED_MARK} Reused from an earlier run: the model, its scores and its conversion "
            "figures. Latency is from this run."
        )


def one_line(message: str) -> str:
    return " ".join(message.split())
