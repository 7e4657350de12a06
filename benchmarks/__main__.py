"""Runs the benchmark. Exits with 1 if Quantline failed on a model, 2 if one could not be made."""

import argparse
import signal
import sys
from dataclasses import asdict
from datetime import UTC, datetime

from benchmarks.comparison import Comparison, Settings
from benchmarks.errors import BenchmarkError
from benchmarks.files import write_json, write_text
from benchmarks.machine import Machine, this_machine
from benchmarks.models.catalog import prepare
from benchmarks.models.photos import find_photos
from benchmarks.options import parse_options
from benchmarks.results import RunResult
from benchmarks.stepwise.catalog import Stepwise
from benchmarks.stepwise.running import run_stepwise
from benchmarks.tables import model_markdown, run_markdown
from benchmarks.tools.catalog import TOOLS, default_tools
from benchmarks.tools.conversion import Limits

INTERRUPTED = 130


def run_benchmarks(options: argparse.Namespace, machine: Machine) -> int:
    cache = options.cache.resolve()
    photos = find_photos(options.photos) if options.photos else None
    limits = Limits(options.time_limit, round(options.memory_limit * 1e9))
    settings = Settings(machine, limits, options.limit, options.reuse_peers, not options.no_folders)
    run = RunResult(f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC", machine)
    print(machine, flush=True)

    unprepared, stepwise_status = False, 0
    for benchmark in options.models:
        if isinstance(benchmark, Stepwise):
            stepwise_status = max(stepwise_status, run_stepwise(benchmark, options, limits))
            continue
        if benchmark.needs_photos and not photos:
            print(f"{benchmark.name}: skipped, as it needs photos; pass --photos DIR")
            continue
        try:
            folder = prepare(benchmark, cache, photos)
        except (BenchmarkError, OSError) as error:
            print(f"{benchmark.name}: could not be prepared: {error}", file=sys.stderr)
            unprepared = True
            continue
        if options.prepare_only:
            print(f"{benchmark.name}: ready in {folder.root}")
            continue
        tools = options.tools or default_tools(benchmark.name, machine.int8_kernels_saturate)
        run.models.append(Comparison(benchmark, folder, settings).run(tools))
        write_json(cache / "results.json", asdict(run))
        write_text(cache / "results.md", run_markdown(run) + "\n")
        print(f"\n{model_markdown(run.models[-1])}\n", flush=True)

    if run.models:
        print(f"Wrote results.md and results.json in {cache}")
    ours = {tool.name for tool in TOOLS.values() if not tool.is_peer}
    we_failed = any(
        result.failure or result.other_shape_failure
        for model in run.models
        for result in model.tools
        if result.tool in ours
    )
    return 2 if unprepared else max(int(we_failed), stepwise_status)


def main() -> int:
    # Unwinding on SIGTERM, as on Ctrl-C, ends a conversion in progress.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    machine = this_machine()
    try:
        return run_benchmarks(parse_options(machine), machine)
    except BenchmarkError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Stopped. Finished work is in the cache; see --reuse-peers.", file=sys.stderr)
        return INTERRUPTED


if __name__ == "__main__":
    sys.exit(main())
