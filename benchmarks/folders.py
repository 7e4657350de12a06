"""Compiles the float model and Quantline's with TVM, and times each folder beside onnxruntime."""

import threading
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

import quantline
from benchmarks.cache import Feed, ModelFolder
from benchmarks.runtime import Model, joined
from benchmarks.scoring import Score, Scorer
from quantline.api.compiling import compile_model
from quantline.runtime.wall_timing import wall_times
from quantline.signature import sizes_of

THREADS = (1, 2)
SECONDS_PER_MODEL = 1.5


@dataclass
class FolderResult:
    source: str  # the tool that made the model, or `float`
    failure: str | None = None
    instructions: str | None = None
    compile_seconds: float | None = None
    size_ratio: float | None = None  # of the library, to the model's file
    score: Score | None = None
    # By the wall clock, for each number of threads.
    milliseconds: dict[int, float] = field(default_factory=dict)
    onnxruntime_milliseconds: dict[int, float] = field(default_factory=dict)


class FolderModel(Model):
    def __init__(self, folder: Path, threads: int = 1) -> None:
        self._compiled, self._turn = quantline.load(folder, threads=threads), threading.Lock()

    def run(self, feed: Feed, outputs: int = 1) -> np.ndarray:
        with self._turn:
            return joined(self._compiled.run(feed)[:outputs])


def compare_folders(
    folder: ModelFolder, models: dict[str, Path], scorer: Scorer
) -> list[FolderResult]:
    feed, results, built = folder.evaluation[0], [], []
    for source, path in models.items():
        results.append(result := FolderResult(source))
        output, started = folder.root / f"{source}-llvm", time.perf_counter()
        try:
            compile_model(path, "llvm", output, shapes=sizes_of(feed), force=True)
            result.compile_seconds = time.perf_counter() - started
            result.score = scorer.score(FolderModel(output))
        except quantline.QuantlineError as error:
            result.failure = str(error)
            continue
        result.instructions = quantline.load(output).manifest.steps[0].cpu
        result.size_ratio = (output / "model.so").stat().st_size / path.stat().st_size
        built.append((result, output, path))
    for threads in THREADS if built else ():
        pairs = [(FolderModel(output, threads), Model(path, threads)) for _, output, path in built]
        runs = [partial(model.run, feed) for pair in pairs for model in pair]
        times = map(median, wall_times(runs, SECONDS_PER_MODEL * len(runs), threads))
        for result, _, _ in built:
            result.milliseconds[threads] = next(times)
            result.onnxruntime_milliseconds[threads] = next(times)
    return results
