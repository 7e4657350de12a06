"""Writes seeded random graphs as .tflite files, and prints a tally. Exits 1 on any fault."""

import argparse
import os
import re
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # threads only cost time on graphs this small
sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

from generated.tflite_trial import TfliteOutcome, run_tflite_trial


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--integer-only", action="store_true")
    arguments = parser.parse_args()
    seeds, outcomes = range(arguments.start, arguments.start + arguments.count), []
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for outcome in pool.map(partial(_trial, arguments.integer_only), seeds):
            outcomes.append(outcome)
            if outcome.fault:
                print(outcome, flush=True)
    causes = Counter(_cause(one.refusal) for one in outcomes if one.refusal)
    for cause, count in causes.most_common():
        print(f"{count} refused: {cause}")
    faults = sum(one.fault is not None for one in outcomes)
    print(f"{len(outcomes)} graphs: {causes.total()} refused, {faults} with a fault.")
    return int(faults > 0)


def _trial(integer_only: bool, seed: int) -> TfliteOutcome:
    with tempfile.TemporaryDirectory() as folder:
        return run_tflite_trial(seed, Path(folder), integer_only)


def _cause(refusal: str) -> str:
    found = re.search(r"\((\w+)\) cannot [^:]*: (.*?)\. ", refusal)
    return ", as ".join(found.groups()) if found else refusal


if __name__ == "__main__":
    sys.exit(main())
