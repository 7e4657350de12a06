"""Two-layer LSTM and GRU classifiers, trained here to tell made-up keywords apart.

Every keyword is the same few sounds in another order, at an uneven pace and in noise. So no
single step, and no average over the steps, gives the class away.
"""

from itertools import permutations
from typing import Any

import numpy as np

from benchmarks.cache import ModelFolder
from benchmarks.files import write_json
from benchmarks.models.exporting import export

INPUT = "features"
STEPS, FEATURES, HIDDEN = 32, 40, 256
SOUNDS = np.random.default_rng(0).standard_normal((4, FEATURES))
KEYWORDS = np.array(list(permutations(range(len(SOUNDS)))))
NOISE = 3.6
UPDATES, BATCH, LEARNING_RATE = 500, 32, 3e-3
CALIBRATION_COUNT, EVALUATION_COUNT = 100, 1000
CONFIG = {"cal_data_dir": "calibration", "metric": "top1"}


def prepare(layer: str, folder: ModelFolder) -> None:
    """`layer` is a class of torch.nn."""
    random = np.random.default_rng(1)
    calibration, _ = _spoken(CALIBRATION_COUNT, random)
    evaluation, labels = _spoken(EVALUATION_COUNT, random)
    for samples, sequences in (folder.calibration, calibration), (folder.evaluation, evaluation):
        samples.root.mkdir()
        for index, sequence in enumerate(sequences):
            np.save(samples.root / f"{index:03d}.npy", sequence[None])
    write_json(folder.labels_file, labels.tolist())
    export(_trained(layer, random), {INPUT: calibration[:1]}, ["logits"], folder.float_model)


def _spoken(count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    labels = random.integers(len(KEYWORDS), size=count)
    ends = STEPS * random.dirichlet([4] * len(SOUNDS), count).cumsum(axis=1)
    places = (np.arange(STEPS)[:, None] > ends[:, None]).sum(axis=2)
    clean = SOUNDS[np.take_along_axis(KEYWORDS[labels], places, axis=1)]
    noisy = (clean + NOISE * random.standard_normal(clean.shape)) / np.hypot(1, NOISE)
    return noisy.astype(np.float32), labels


def _trained(layer: str, random: np.random.Generator) -> Any:
    import torch

    class Classifier(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = getattr(torch.nn, layer)(FEATURES, HIDDEN, 2, batch_first=True)
            self.head = torch.nn.Linear(HIDDEN, len(KEYWORDS))

        def forward(self, features: torch.Tensor) -> dict[str, torch.Tensor]:
            return {"logits": self.head(self.layers(features)[0][:, -1])}

    torch.manual_seed(0)
    network = Classifier()
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, UPDATES)
    for _ in range(UPDATES):
        features, labels = map(torch.from_numpy, _spoken(BATCH, random))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(features)["logits"], labels).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        schedule.step()
    return network
