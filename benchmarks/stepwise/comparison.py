"""Scores and times one model's entries, and lays them out as a table."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from benchmarks.errors import BenchmarkError
from benchmarks.latency import measure_milliseconds
from benchmarks.stepwise.catalog import Stepwise
from benchmarks.stepwise.entries import Entry
from benchmarks.stepwise.session import Session
from benchmarks.stepwise.tasks import Measures, Task
from benchmarks.tables import markdown_table, one_line


def compare(benchmark: Stepwise, entries: list[Entry], samples: list[Any]) -> str:
    """The float model is the first entry. One that turns out not to work gets its `failure`."""
    task, floats, peer = benchmark.task, entries[0], benchmark.peers[-1]
    models = {floats.tool: Session(floats.path)}
    for entry in _working(entries[1:]):
        with _noting_failure(entry):
            models[entry.tool] = Session(entry.path)
    measures = _measure(task, entries, models, samples)
    models = {entry.tool: models[entry.tool] for entry in _working(entries)}

    rows = {entry.tool: {"Tool": entry.tool} for entry in entries}
    for tool in models:
        rows[tool] |= task.cells(measures[tool])
    for step, feed in task.timed_feeds(samples).items():
        times = measure_milliseconds(models, feed)
        for tool, time in times.items():
            rows[tool][f"{step} ms"] = f"{time:.3f}" if time < 10 else f"{time:.1f}"
            rows[tool][f"{step} speed-up"] = f"{times[floats.tool] / time:.2f}×"
            rows[tool][f"{step} of peer"] = f"{time / times[peer]:.2f}" if peer in times else ""
    for entry in _working(entries):
        size = entry.path.stat().st_size
        rows[entry.tool]["MB"] = f"{size / 1e6:.2f}"
        rows[entry.tool]["Size"] = f"{size / floats.path.stat().st_size:.2f}"
    for entry in entries:
        rows[entry.tool] |= entry.conversion | ({"SQNR dB": "failed"} if entry.failure else {})

    introduction = (
        f"{len(samples)} evaluation samples with {len(measures[floats.tool]['kept'])} decisions. "
        f"A decision is {task.decision}. Times are on one thread; Of peer divides by {peer}'s."
    )
    blank = {title: "" for row in rows.values() for title in row}
    table = markdown_table([blank | row for row in rows.values()])
    notes = [f"- {one.tool} failed: {one_line(one.failure)}" for one in entries if one.failure]
    return "\n\n".join(
        filter(None, [f"## {benchmark.name}", introduction, table, "\n".join(notes)])
    )


def _measure(
    task: Task, entries: list[Entry], models: dict[str, Session], samples: list[Any]
) -> dict[str, Measures]:
    """One sample at a time, as a decoder's logits for all of them would take gigabytes."""
    floats, *others = entries
    found: dict[str, list[Measures]] = {entry.tool: [] for entry in entries}
    for sample in samples:
        reference = task.run(models[floats.tool], sample)
        found[floats.tool].append(task.measure(reference, reference, sample))
        for entry in _working(others):
            with _noting_failure(entry):
                output = task.run(models[entry.tool], sample)
                if output.shape != reference.shape or not np.isfinite(output).all():
                    raise BenchmarkError("its output has another shape, or is not finite")
                found[entry.tool].append(task.measure(reference, output, sample))
    return {
        tool: {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        for tool, parts in found.items()
        if parts
    }


def _working(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if not entry.failure]


@contextmanager
def _noting_failure(entry: Entry) -> Iterator[None]:
    try:
        yield
    except BenchmarkError as error:
        entry.failure = str(error)
