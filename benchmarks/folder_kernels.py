"""Lists the slowest kernels of a model that is compiled for `llvm`, on one thread."""

import argparse
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from benchmarks.cache import Feed, ModelFolder
from quantline.graph.io import load_model
from quantline.graph.standardize import standardize
from quantline.runtime.compilers.cpus import host_instructions
from quantline.runtime.compilers.shapes import set_shapes
from quantline.runtime.compilers.tvm import cpu
from quantline.runtime.compilers.tvm.importing import imported
from quantline.runtime.compilers.tvm.lowering.pipeline import lower
from quantline.runtime.compilers.tvm.passes import compiled
from quantline.runtime.compilers.tvm.targets import cpu_target
from quantline.runtime.compilers.tvm.workers import Workers
from quantline.signature import sizes_of

OURS = re.compile(r"(product|sliding|rows|elementwise)\d*")
RUNS = 15


@dataclass(frozen=True)
class Call:
    name: str
    seconds: float
    arguments: list[Any]  # the last is the result, until the next call


class Traced:
    """A model on this CPU, with the kernels that a CPU gets, or with those of a GPU's lowering."""

    def __init__(self, path: Path, feed: Feed, as_for_gpu: bool = False) -> None:
        model, instructions = load_model(path), host_instructions()
        standardize(model)
        set_shapes(model, sizes_of(feed))
        lowered = lower(model, fuses_layer_inputs=not as_for_gpu)
        module = imported(lowered, lambda kernel: cpu.write_kernel(kernel, instructions))
        executable = compiled(module, cpu_target(instructions))
        self._machine = tvm.relax.VirtualMachine(executable, tvm.cpu())
        self._inputs = [tvm.runtime.tensor(feed[value.name]) for value in model.graph.inputs]

    def run(self, observe: Callable[[Call], None]) -> None:
        started = [0.0]

        def around(function: Any, name: str, is_before: bool, result: Any, *arguments: Any) -> None:
            if is_before:
                started[0] = time.perf_counter()
            elif not name.startswith("vm."):
                observe(Call(name, time.perf_counter() - started[0], [*arguments]))

        self._machine.set_instrument(around)
        Workers(1).call(self._machine["main"], *self._inputs)


def slowest(traced: Traced) -> Iterator[str]:
    calls: list[tuple[float, str]] = []

    def note(call: Call) -> None:  # a tensor that is kept could not be reused by the next run
        sizes = ", ".join(f"{x.dtype}{list(x.shape)}" for x in call.arguments)
        calls.append((1000 * call.seconds, f"{call.name}({sizes})"))

    for _ in range(RUNS):
        traced.run(note)
    least = np.reshape([milliseconds for milliseconds, _ in calls], (RUNS, -1)).min(0)
    yield f"{len(least)} kernels take {least.sum():.2f} ms."
    for place in np.argsort(-least):
        yield f"{least[place]:8.3f} ms  #{place} {calls[place][1]}"


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("model", type=Path, help="a file in the benchmark's cache")
    parser.add_argument("--top", type=int, default=15)
    arguments = parser.parse_args()
    traced = Traced(arguments.model, ModelFolder(arguments.model.parent).evaluation[0])
    print(*list(slowest(traced))[: 1 + arguments.top], sep="\n")


if __name__ == "__main__":
    main()
