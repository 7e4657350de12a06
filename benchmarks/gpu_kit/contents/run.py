"""Checks each CUDA kernel of this kit against the CPU's result, and times the models.

It needs CUDA 13 and numpy. It exits with 1 if a kernel is wrong or a model does not run.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import peers
from runtime import Runtime, Value, text_of

KIT = Path(__file__).resolve().parent
OURS = re.compile(r"(product|sliding|rows|elementwise)\d*")
# Expected floats are stored in 16 bits. A few integers may round to the next step.
LEAST_DB = 45.0


def milliseconds(run: Callable[[], object], wait: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        wait()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[len(times) // 4 :])


def sqnr_db(expected: np.ndarray, actual: np.ndarray) -> float:
    expected, actual = expected.astype(float), actual.astype(float)
    noise = np.square(expected - actual).sum()
    return 150.0 if noise == 0 else float(10 * np.log10(np.square(expected).sum() / noise))


def try_case(folder: Path, inputs: list[np.ndarray], repeats: int) -> dict[str, object]:
    """Each kernel's result is replaced by the expected one, so a wrong kernel spoils no other."""
    runtime, kernels = Runtime(KIT / "tvm"), []
    machine, expected = runtime.load(folder), list(np.load(folder / "expected.npz").values())
    tensors = list(map(runtime.tensor, inputs))

    def run() -> None:
        runtime.release(runtime.call(machine.main, *tensors))

    def check(kernel: Value, name: Value, is_before: Value, _: Value, *arguments: Value) -> None:
        if is_before.bits or runtime.is_recording() or not OURS.fullmatch(text_of(name)):
            return
        right, found = expected[len(kernels)], runtime.read(arguments[-1])
        # Kernels are timed in a queue, which hides the wait for the GPU's answer.
        start, count = time.perf_counter(), min(repeats, 50)
        for _ in range(count):
            runtime.call(kernel, *arguments)
        runtime.wait()
        each = 1e6 * (time.perf_counter() - start) / count if count else None
        kernels.append({"name": text_of(name), "sqnr_db": sqnr_db(right, found), "us": each})
        runtime.write(arguments[-1], right)

    runtime.call(machine.set_instrument, runtime.function(check))
    run()  # only a machine's first run launches the kernels one by one
    machine = runtime.load(folder)
    latency = milliseconds(run, runtime.wait, repeats) if repeats else None
    if len(kernels) != len(expected):
        raise RuntimeError(f"{len(kernels)} kernels ran, and {len(expected)} were expected.")
    wrong = [f"#{n} {k['name']}" for n, k in enumerate(kernels) if not k["sqnr_db"] >= LEAST_DB]
    return {"ms": latency, "wrong": wrong, "kernels": kernels}


def measure(model: str, case: str, repeats: int) -> dict[str, object]:
    inputs = list(np.load(KIT / model / "inputs.npz").values())
    if (KIT / model / case).is_dir():
        return try_case(KIT / model / case, inputs, repeats)
    return {"ms": milliseconds(*dict(peers.available(KIT / model, inputs))[case](), repeats)}


def measure_aside(model: str, case: str, repeats: int) -> dict[str, object]:
    """A faulty kernel ends every later call of its process, so each case gets its own."""
    command = [sys.executable, __file__, "--repeats", str(repeats), "--only", model, case]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        return {"failure": (done.stderr.splitlines() or [f"exit {done.returncode}"])[-1]}
    return json.loads(done.stdout.splitlines()[-1])


def described(result: dict) -> str:
    facts = [f"{result['ms']:.3f} ms"] if result.get("ms") else []
    if kernels := result.get("kernels"):
        facts.append(f"{len(kernels) - len(result['wrong'])} of {len(kernels)} kernels are right")
        facts += [f"wrong: {', '.join(result['wrong'])}"] * bool(result["wrong"])
    return result.get("failure") or "; ".join(facts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=400, help="timed runs; 0 only checks")
    parser.add_argument("--json", type=Path, help="also write every kernel's figures here")
    parser.add_argument("--only", nargs=2, metavar=("MODEL", "CASE"), help=argparse.SUPPRESS)
    options, results, is_right = parser.parse_args(), {}, True
    if options.only:
        print(json.dumps(measure(*options.only, options.repeats)))
        return 0
    for folder in sorted(path.parent for path in KIT.glob("*/inputs.npz")):
        ours = sorted(path.parent.name for path in folder.glob("*/model.so"))
        theirs = [name for name, _ in peers.available(folder, [])] if options.repeats else []
        measured = partial(measure_aside, folder.name, repeats=options.repeats)
        for case in (*ours, *theirs):
            result = results.setdefault(folder.name, {})[case] = measured(case)
            is_right &= case in theirs or result.get("wrong") == []
            print(f"{folder.name}, {case}: {described(result)}", flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1), "utf-8")
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
