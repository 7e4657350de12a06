"""Gives seeded random graphs to the other side's tools, and prints a tally. Exits 1 on a fault."""

import argparse
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # threads only cost time on graphs this small
sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

from generated.handoff_trial import CHECKS, HandoffOutcome, run_handoff_trial


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--verbose", action="store_true", help="also print what was told")
    arguments = parser.parse_args()
    seeds, tally = range(arguments.start, arguments.start + arguments.count), Counter[str]()
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for outcome in pool.map(partial(_trial, arguments.check), seeds):
            tally["with a fault" if outcome.fault else outcome.result] += 1
            if outcome.fault or (arguments.verbose and outcome.detail):
                print(outcome, flush=True)
    print(f"{len(seeds)} graphs: {', '.join(f'{n} {kind}' for kind, n in tally.most_common())}.")
    return int("with a fault" in tally)


def _trial(check: str, seed: int) -> HandoffOutcome:
    with tempfile.TemporaryDirectory() as folder:
        return run_handoff_trial(check, seed, Path(folder))


if __name__ == "__main__":
    sys.exit(main())
