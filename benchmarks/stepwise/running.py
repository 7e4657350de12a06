"""Runs one step-by-step benchmark, from its raw data to its table."""

import argparse
import sys

from benchmarks.errors import BenchmarkError
from benchmarks.files import write_text
from benchmarks.stepwise.catalog import Stepwise, prepare
from benchmarks.stepwise.comparison import compare
from benchmarks.stepwise.entries import Entry, peer_entry, quantline_entries
from benchmarks.tools.conversion import Limits


def run_stepwise(benchmark: Stepwise, options: argparse.Namespace, limits: Limits) -> int:
    """Returns 1 if Quantline failed on the model, and 2 if the model could not be made."""
    try:
        folder = prepare(benchmark, options.cache.resolve())
    except (BenchmarkError, OSError) as error:
        print(f"{benchmark.name}: could not be prepared: {error}", file=sys.stderr)
        return 2
    if options.prepare_only:
        print(f"{benchmark.name}: ready in {folder.root}")
        return 0

    ours = quantline_entries(folder, limits)
    peers = [peer_entry(peer, folder, limits) for peer in benchmark.peers]
    samples = benchmark.task.samples(folder)[: options.limit]
    table = compare(benchmark, [Entry("float", folder.float_model), *ours, *peers], samples)
    write_text(folder.root / "results.md", table + "\n")
    print(f"\n{table}\n\nWrote results.md in {folder.root}", flush=True)
    return int(any(entry.failure for entry in ours))
