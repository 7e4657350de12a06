"""The command line."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from benchmarks.machine import Machine
from benchmarks.models.catalog import BENCHMARKS
from benchmarks.stepwise.catalog import STEPWISE
from benchmarks.tools.catalog import TOOLS

MODELS = BENCHMARKS | STEPWISE
USABLE_MEMORY_SHARE = 0.75

Entry = TypeVar("Entry")
Number = TypeVar("Number", int, float)


def parse_options(machine: Machine) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Quantize real models with Quantline and its peers, and compare the results.",
    )
    parser.add_argument(
        "--photos",
        type=Path,
        metavar="DIR",
        help="ImageNet photos: calibration/, evaluation/ and labels.txt (`file class-index`); "
        "without them the classifiers are skipped",
    )
    parser.add_argument(
        "--models",
        type=_chosen_from(MODELS),
        default=list(MODELS.values()),
        metavar="A,B",
        help=f"of {', '.join(MODELS)} (default: all)",
    )
    parser.add_argument(
        "--tools",
        type=_chosen_from(TOOLS),
        metavar="A,B",
        help=f"of {', '.join(TOOLS)} (default: all, but 7bit only on AVX2 without VNNI, and "
        "some only on the models that they are meant for)",
    )
    parser.add_argument(
        "--cache",
        type=Path,
        default=Path(".cache/bench"),
        metavar="DIR",
        help="for models, samples and results (default: %(default)s)",
    )
    parser.add_argument(
        "--limit", type=_positive(int), metavar="N", help="score on at most N evaluation samples"
    )
    parser.add_argument(
        "--prepare-only", action="store_true", help="only make the float models and their samples"
    )
    parser.add_argument(
        "--reuse-peers",
        action="store_true",
        help="take the peers' models, scores and conversion figures from an earlier run with "
        "this CPU and these versions; latency is measured afresh",
    )
    parser.add_argument(
        "--no-folders",
        action="store_true",
        help="do not compile the float model and that of the tool quantline with TVM",
    )
    parser.add_argument(
        "--time-limit",
        type=_positive(float),
        default=900,
        metavar="SECONDS",
        help="a longer conversion fails (default: %(default)s)",
    )
    parser.add_argument(
        "--memory-limit",
        type=_positive(float),
        default=USABLE_MEMORY_SHARE * machine.memory_bytes / 1e9,
        metavar="GB",
        help="a conversion that takes more fails (default here: %(default).1f)",
    )
    return parser.parse_args()


def _chosen_from(table: dict[str, Entry]) -> Callable[[str], list[Entry]]:
    def choose(text: str) -> list[Entry]:
        names = dict.fromkeys(name.strip() for name in text.split(","))
        for name in names:
            if name not in table:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(table)}")
        return [table[name] for name in names]

    return choose


def _positive(kind: type[Number]) -> Callable[[str], Number]:
    def number(text: str) -> Number:
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above zero")
        return kind(text)

    return number
