"""Converts seeded random graphs for every target, and prints a tally. Exits 1 on any fault."""

import argparse
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.table import Table

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # threads only cost time on graphs this small
sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

from generated.trial import Outcome, run_trial

VERDICTS = ("good", "degraded", "broken", "unverified", "refused")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generated", description=__doc__)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep each conversion")
    parser.add_argument("--verbose", action="store_true", help="print a line for each graph")
    parser.add_argument(
        "--stepwise",
        action="store_true",
        help="graphs with integer inputs, recurrent layers, Einsum or control flow",
    )
    arguments = parser.parse_args()
    seeds = range(arguments.start, arguments.start + arguments.count)
    trial = partial(_trial, keep=arguments.keep, stepwise=arguments.stepwise)
    outcomes = []
    with ProcessPoolExecutor(arguments.jobs) as pool:
        try:
            for outcome in pool.map(trial, seeds):
                outcomes.append(outcome)
                if outcome.fault or outcome.is_foretold or arguments.verbose:
                    print(outcome, flush=True)
        except KeyboardInterrupt:
            pool.shutdown(cancel_futures=True)
    _print_tally(outcomes)
    return int(len(outcomes) < len(seeds) or any(outcome.fault for outcome in outcomes))


def _trial(seed: int, keep: Path | None, stepwise: bool) -> Outcome:
    if keep:
        return run_trial(seed, keep / str(seed), stepwise=stepwise)
    with tempfile.TemporaryDirectory() as folder:
        return run_trial(seed, Path(folder), stepwise=stepwise)


def _print_tally(outcomes: list[Outcome]) -> None:
    table = Table("Target", "Effort", "Graphs", *VERDICTS, "good, 8-bit", "Faults", box=None)
    for setting in sorted({(o.target, o.effort) for o in outcomes}):
        group = [o for o in outcomes if (o.target, o.effort) == setting]
        verdicts = Counter(o.verdict for o in group)
        small = sum(o.verdict == "good" and not (o.float_weights or o.fault) for o in group)
        counts = (len(group), *(verdicts[verdict] for verdict in VERDICTS))
        faults = sum(o.fault is not None for o in group)
        table.add_row(*setting, *map(str, counts), f"{small / len(group):.1%}", str(faults))
    Console(width=100).print(table)
    kinds = Counter(o.fault for o in outcomes if o.fault)
    told = ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "no fault"
    foretold = sum(o.is_foretold for o in outcomes)
    print(f"{len(outcomes)} graphs: {told}; {foretold} below their verdict, as a warning foretold.")


if __name__ == "__main__":
    sys.exit(main())
