"""How close a model's outputs are to the float model's."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from benchmarks.cache import ModelFolder, SampleSet
from benchmarks.errors import BenchmarkError
from benchmarks.files import atomic
from benchmarks.machine import usable_cores
from benchmarks.models.decisions import Decision, share_equal
from benchmarks.runtime import Model

PADDING_MASK = "attention_mask"

Item = TypeVar("Item")
Energies = tuple[float, float]  # Σ reference², Σ error²


@dataclass(frozen=True)
class Score:
    sqnr_db: float | None  # None when the outputs are identical
    decisions_kept: float
    top1: float | None
    # Outputs at padded positions are never read, yet they can hold most of the error.
    unpadded_sqnr_db: float | None = None


class Scorer:
    """Scores on one sample set. Only sums and decisions are held, never the outputs."""

    def __init__(
        self, folder: ModelFolder, samples: SampleSet, decision: Decision[Any], limit: int | None
    ) -> None:
        self._folder, self._samples, self._decision = folder, samples, decision
        self.count = min(len(samples), limit or len(samples))
        self.key = f"{samples.root.name}, {self.count} samples, {decision.outputs} output(s)"
        labels = folder.labels() if samples == folder.evaluation else None
        self._labels = labels and labels[: self.count]
        self._save_float_outputs()
        self._float_readings = [
            decision.read(self._float_output(index), samples[index]) for index in range(self.count)
        ]

    def float_score(self) -> Score:
        return Score(None, 1.0, self._top1(self._float_readings))

    def score(self, model: Model) -> Score:
        rows = _on_all_cores(lambda index: self._compare(model, index), list(range(self.count)))
        energies, unpadded, readings = (list(column) for column in zip(*rows, strict=True))
        kept = self._decision.share_kept(self._float_readings, readings)
        return Score(_sqnr_db(energies), kept, self._top1(readings), _sqnr_db(unpadded))

    def _compare(self, model: Model, index: int) -> tuple[Energies, Energies, Any]:
        feed, reference = self._samples[index], self._float_output(index).astype(np.float64)
        output = model.run(feed, self._decision.outputs)
        if output.shape != reference.shape:
            raise BenchmarkError(f"its output has shape {output.shape}, not {reference.shape}")
        if not np.isfinite(output).all():
            raise BenchmarkError(f"its output for sample {index} is not finite")
        unpadded = 0.0, 0.0
        if PADDING_MASK in feed:
            real = feed[PADDING_MASK] != 0
            unpadded = _energies(reference[real], output[real])
        return _energies(reference, output), unpadded, self._decision.read(output, feed)

    def _top1(self, readings: list[Any]) -> float | None:
        return share_equal(self._labels, readings) if self._labels else None

    def _float_output(self, index: int) -> np.ndarray:
        return np.load(self._float_path(index))

    def _float_path(self, index: int) -> Path:
        path = self._folder.float_output(self._samples, index)
        return path.with_stem(path.stem + "+" * (self._decision.outputs - 1))

    def _save_float_outputs(self) -> None:
        paths = list(map(self._float_path, range(self.count)))
        missing = [index for index, path in enumerate(paths) if not path.exists()]
        if not missing:
            return
        model = Model(self._folder.float_model)

        def save(index: int) -> None:
            with atomic(paths[index]) as partial, partial.open("wb") as stream:
                np.save(stream, model.run(self._samples[index], self._decision.outputs))

        _on_all_cores(save, missing)


def _energies(reference: np.ndarray, output: np.ndarray) -> Energies:
    return np.square(reference).sum(), np.square(output - reference).sum()


def _sqnr_db(samples: list[Energies]) -> float | None:
    signal, noise = np.sum(samples, axis=0)
    return float(10 * np.log10(signal / noise)) if noise else None


def _on_all_cores(work: Callable[[int], Item], indices: list[int]) -> list[Item]:
    # A sample per core scales better than a sample across cores, and onnxruntime frees the GIL.
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(work, indices))
