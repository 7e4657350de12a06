"""Sets the report's integer share beside a count from onnxruntime's profile of the written file.

Exits 1 if any pair differs by more than 2 points. `--cache` names what `make bench` has prepared.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # threads only cost time on graphs this small
sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

from benchmarks.cache import ModelFolder
from benchmarks.profiling import write_config
from generated.graph import generate
from generated.trial import Outcome, convert, write_project
from profiled_work import profiled_share

TARGETS = ("cpu", "arm", "cpu-avx2")  # those that are deployed in onnxruntime
MOST_POINTS = 2.0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.integer_share", description=__doc__)
    parser.add_argument("models", nargs="*", help="benchmark models, in place of generated graphs")
    parser.add_argument("--cache", type=Path, default=Path())
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--effort", default="fast")
    arguments = parser.parse_args()
    gaps, partial = [], 0
    for name, config in _configs(arguments):
        run = convert(config)
        reported = run.measured.integer_mac_share
        profiled = profiled_share(run.files.quantized, run.prepared.workload.feed)
        gaps.append(100 if reported is None else 100 * abs(reported - profiled))
        partial += 0 < profiled < 1
        if arguments.models or gaps[-1] > MOST_POINTS:
            told = "unknown" if reported is None else f"{reported:.2%}"
            print(f"{name}: {told} in the report, {profiled:.2%} in the profile", flush=True)
    agreed = sum(gap <= MOST_POINTS for gap in gaps)
    print(
        f"{agreed} of {len(gaps)} agree to {MOST_POINTS:g} points; the largest gap is "
        f"{max(gaps):.2f}. {partial} are partly in integers."
    )
    return int(agreed < len(gaps))


def _configs(arguments: argparse.Namespace) -> Iterator[tuple[str, Path]]:
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            model = ModelFolder(arguments.cache / name)
            yield name, write_config(model, Path(scratch, name), arguments.effort)
    for seed in range(arguments.start, arguments.start + arguments.count * (not arguments.models)):
        with tempfile.TemporaryDirectory() as scratch:
            outcome = Outcome(seed, TARGETS[seed % len(TARGETS)], arguments.effort)
            config = write_project(generate(seed), Path(scratch), outcome, vary_sizes=True)
            yield f"seed {seed} on {outcome.target}", config


if __name__ == "__main__":
    sys.exit(main())
