"""Records conversions, and shows whether another source tree still writes the same files."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from benchmarks.replay_differences import differences
from benchmarks.replay_doors import FAILURE, PLAN, REPORT, Case, convert, import_from, read_json

REPOSITORY_ROOT = Path(__file__).parents[1]
_REPLAYED = "replayed"  # in a record: what its plan gives, if the search wrote other bytes


def main() -> int:
    options = _parse_options()
    # A sum's last bit can depend on how many threads share it. The workers inherit this.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    return _record(options) if options.command == "record" else _compare(options)


def _parse_options() -> argparse.Namespace:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("folder", type=_absolute, metavar="FOLDER", help="holds the records")
    shared.add_argument(
        "--source",
        type=_source_tree,
        default=REPOSITORY_ROOT,
        metavar="TREE",
        help="the checkout that converts (default: this one)",
    )
    shared.add_argument(
        "--only", default="", metavar="PATTERN", help="a part of the cases' names; * is any text"
    )
    shared.add_argument("--jobs", type=int, default=1, metavar="N", help="processes")
    shared.add_argument("--verbose", action="store_true", help="print a line for each case")

    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    record = commands.add_parser("record", parents=[shared], help="convert, and keep the results")
    record.add_argument("--count", type=int, default=200, help="of generated graphs")
    record.add_argument(
        "--models", metavar="A,B", help="the benchmark's models, or all, in place of the graphs"
    )
    record.add_argument("--photos", type=Path, metavar="DIR", help="as for the benchmark")
    record.add_argument("--cache", type=Path, default=Path(".cache/bench"), metavar="DIR")
    compare = commands.add_parser("compare", parents=[shared], help="convert again, and compare")
    compare.add_argument(
        "--search",
        action="store_true",
        help="search anew where timings do not steer it, and compare plans and reports too",
    )
    compare.add_argument(
        "--keep", type=_absolute, metavar="DIR", help="for the files of the cases that differ"
    )
    return parser.parse_args()


def _absolute(text: str) -> Path:
    return Path(text).resolve()


def _source_tree(text: str) -> Path:
    if not Path(text, "pipeline", "quantline").is_dir():
        raise argparse.ArgumentTypeError(f"{text} has no pipeline/quantline")
    return _absolute(text)


def _record(options: argparse.Namespace) -> int:
    from benchmarks import replay_cases  # only recording needs the generator and the exporters

    found = (
        replay_cases.models(options.folder, options.models, options.cache, options.photos)
        if options.models
        else replay_cases.graphs(options.folder, options.count)
    )
    cases = [case for case in found if _matches(case, options.only)]
    failed = sum(_run_all(partial(_record_case, options.folder), cases, options))
    print(f"{len(cases) - failed} cases recorded from {options.source}; {failed} failed.")
    return int(failed > 0 or not cases)


def _compare(options: argparse.Namespace) -> int:
    saved = map(Case.load, sorted(options.folder.glob("cases/*/case.json")))
    chosen = [case for case in saved if _matches(case, options.only)]
    cases = [c for c in chosen if not (options.search and _is_timed(c, options.folder))]
    if not cases:
        print(f"{options.folder} holds no case to compare with these options.", file=sys.stderr)
        return 2
    work = partial(_compare_case, options.folder, options.search, options.keep)
    different = sum(_run_all(work, cases, options))
    skipped = f"; {len(chosen) - len(cases)} skipped, as timings steer their search"
    print(
        f"{len(cases)} cases {'searched' if options.search else 'replayed'} by {options.source}: "
        f"{different} differ{skipped * options.search}."
    )
    return int(different > 0)


def _matches(case: Case, pattern: str) -> bool:
    return fnmatchcase(case.name, f"*{pattern}*")


def _is_timed(case: Case, folder: Path) -> bool:
    report = read_json(case.record(folder) / REPORT)
    return case.is_integer and case.keys["effort"] != "fast" and report["latency"]["is_target"]


def _run_all(
    work: Callable[[Case], list[str]], cases: list[Case], options: argparse.Namespace
) -> Iterator[bool]:
    """Prints what `work` finds wrong with each case, and yields whether it found anything."""
    pool = ProcessPoolExecutor(options.jobs, get_context("spawn"), import_from, (options.source,))
    try:
        results = pool.map(partial(_timed, work), cases)
        for case, (faults, seconds) in zip(cases, results, strict=True):
            if faults or options.verbose:
                print(f"{case.name} ({seconds:.1f} s)", *faults, sep="\n  ", flush=True)
            yield bool(faults)
    finally:
        pool.shutdown(cancel_futures=True)


def _timed(work: Callable[[Case], list[str]], case: Case) -> tuple[list[str], float]:
    start = time.perf_counter()
    return work(case), time.perf_counter() - start


def _record_case(folder: Path, case: Case) -> list[str]:
    record = case.record(folder)
    shutil.rmtree(record, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        written = convert(case, folder, Path(scratch).resolve(), plan=None, with_report=True)
        if (written / FAILURE).exists():
            return (written / FAILURE).read_text("utf-8").splitlines()
        shutil.copytree(written, record)
    if case.replays:
        # A search can reuse ranges from its earlier trials, which may differ in their last bit.
        with tempfile.TemporaryDirectory() as scratch:
            written = convert(case, folder, Path(scratch).resolve(), record / PLAN, False)
            if (written / FAILURE).exists():
                return (written / FAILURE).read_text("utf-8").splitlines()
            if lines := list(differences(record, written, with_json=False)):
                print(f"{case.name}: its replay is kept too", *lines, sep="\n  ", flush=True)
                shutil.copytree(written, record / _REPLAYED)
    case.save(record / "case.json")  # last, so that a stopped run leaves no half of a case
    return []


def _compare_case(folder: Path, search: bool, keep: Path | None, case: Case) -> list[str]:
    record = case.record(folder)
    plan = record / PLAN if case.replays and not search else None
    if plan and (record / _REPLAYED).exists():
        record /= _REPLAYED
    with_report = search or case.door == "verify"
    with tempfile.TemporaryDirectory() as scratch:
        written = convert(case, folder, Path(scratch).resolve(), plan, with_report)
        if (written / FAILURE).exists():
            faults = (written / FAILURE).read_text("utf-8").splitlines()
        else:
            faults = list(differences(record, written, with_report))
        if faults and keep:
            shutil.copytree(written, keep / case.name, dirs_exist_ok=True)
    return faults


if __name__ == "__main__":
    sys.exit(main())
