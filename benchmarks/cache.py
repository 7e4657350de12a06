"""Where one model's files lie in the cache."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Feed = dict[str, np.ndarray]
EVALUATION = "evaluation"


@dataclass(frozen=True)
class SampleSet:
    """Samples as `<input name>/NNN.npy`, with the batch axis, ready to feed."""

    root: Path

    def write(self, feeds: Iterable[Feed]) -> None:
        for index, feed in enumerate(feeds):
            for name, array in feed.items():
                (self.root / name).mkdir(parents=True, exist_ok=True)
                np.save(self.root / name / f"{index:03d}.npy", np.ascontiguousarray(array))

    def input_folders(self) -> list[Path]:
        return sorted(path for path in self.root.iterdir() if path.is_dir())

    def __len__(self) -> int:
        return sum(1 for _ in self.input_folders()[0].glob("*.npy"))

    def __getitem__(self, index: int) -> Feed:
        return {path.name: np.load(path / f"{index:03d}.npy") for path in self.input_folders()}

    def __iter__(self) -> Iterator[Feed]:
        return (self[index] for index in range(len(self)))


@dataclass(frozen=True)
class ModelFolder:
    root: Path

    @property
    def float_model(self) -> Path:
        return self.root / "float.onnx"

    @property
    def folded_model(self) -> Path:
        """The float model as the peers get it."""
        return self.root / "folded.onnx"

    @property
    def calibration(self) -> SampleSet:
        return SampleSet(self.root / "calibration")

    @property
    def evaluation(self) -> SampleSet:
        return SampleSet(self.root / EVALUATION)

    def evaluation_at(self, shape: str) -> SampleSet:
        """A further evaluation set, in a shape that calibration never saw."""
        return SampleSet(self.root / f"{EVALUATION}-{shape}")

    @property
    def labels_file(self) -> Path:
        """A JSON list: the right decision for each evaluation sample."""
        return self.root / "labels.json"

    def labels(self) -> list[Any] | None:
        return json.loads(self.labels_file.read_text()) if self.labels_file.exists() else None

    def float_output(self, samples: SampleSet, index: int) -> Path:
        return self.root / "float-outputs" / samples.root.name / f"{index:03d}.npy"

    def quantized_model(self, tool: str) -> Path:
        return self.root / f"{tool}.onnx"

    def log(self, tool: str) -> Path:
        return self.root / f"{tool}.log"

    def record(self, tool: str) -> Path:
        """The tool's last conversion figures and scores."""
        return self.root / f"{tool}.result.json"
