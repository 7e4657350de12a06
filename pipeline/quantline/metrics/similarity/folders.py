"""Pairing the files of two folders, and scoring each pair."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from quantline.data.listing import IMAGE_SUFFIXES, natural_key
from quantline.data.strays import is_litter
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.metrics.similarity import measures
from quantline.metrics.similarity.pictures import as_frame, as_planes, read_values, span_of
from quantline.metrics.similarity.vmaf import vmaf
from quantline.parallel import ordered_map
from quantline.progress import Progress

METRICS = ("cosine", "l2", "psnr", "ssim", "vmaf")
Scores = dict[str, float | None]


@dataclass(frozen=True)
class Pair:
    name: str
    scores: Scores
    absent: dict[str, str]  # why a score is None


@dataclass(frozen=True)
class Skipped:
    name: str
    reason: str


@dataclass(frozen=True)
class Comparison:
    only_in_folder1: list[str]
    only_in_folder2: list[str]
    files: list[Pair] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    @property
    def mean(self) -> Scores:
        """Each metric's mean. An identical pair's infinite PSNR counts only if all are so."""
        means: Scores = {}
        for metric in METRICS:
            values = self._values(metric)
            values = [value for value in values if math.isfinite(value)] or values
            means[metric] = math.fsum(values) / len(values) if values else None
        return means

    @property
    def worst(self) -> Scores:
        return {m: (max if m == "l2" else min)(self._values(m), default=None) for m in METRICS}

    def _values(self, metric: str) -> list[float]:
        return [value for pair in self.files if (value := pair.scores[metric]) is not None]


def compare_folders(baseline: Path, other: Path, progress: Progress) -> Comparison:
    first, second = _listed(baseline), _listed(other)
    shared = set(first) & set(second)
    if not shared:
        raise QuantlineError(
            f"No file has the same name in both folders: {shown(baseline)} has {first[0]}, and "
            f"{shown(other)} has {second[0]}. Give each pair one name, suffix and subfolder."
        )
    only_first, only_second = ([n for n in names if n not in shared] for names in (first, second))
    comparison = Comparison(only_first, only_second)
    names = [name for name in first if name in shared]
    results = ordered_map(lambda name: _score(name, baseline / name, other / name), names)
    for result in progress.track(results, len(shared), "files"):
        if isinstance(result, Pair):
            comparison.files.append(result)
        else:
            comparison.skipped.append(result)
    if not comparison.files:
        reasons = [skipped.reason for skipped in comparison.skipped[:5]]
        heading = f"None of the {len(shared)} pair(s) can be compared."
        raise QuantlineError("\n".join([heading, *reasons]))
    return comparison


def _listed(folder: Path) -> list[str]:
    if not folder.is_dir():
        cause = "is not a folder" if folder.exists() else "does not exist"
        raise QuantlineError(f"{shown(folder)} {cause}. Give a folder of JPG, PNG or NPY files.")
    names = [
        name.as_posix()
        for name in sorted((p.relative_to(folder) for p in folder.rglob("*")), key=natural_key)
        if name.suffix.lower() in IMAGE_SUFFIXES | {".npy"}
        and not any(map(is_litter, name.parts))
        and not (folder / name).is_dir()
    ]
    if not names:
        raise QuantlineError(f"{shown(folder)} holds no JPG, PNG or NPY files. Put them there.")
    return names


def _score(name: str, baseline_path: Path, other_path: Path) -> Pair | Skipped:
    try:
        baseline, other = read_values(baseline_path), read_values(other_path)
    except QuantlineError as error:
        return Skipped(name, str(error))
    if baseline.shape != other.shape:
        shapes = f"{baseline.shape} and {other.shape}"
        return Skipped(name, f"{name} has the shapes {shapes}. Save both in one size and layout.")
    x, y, span = baseline.astype(np.float64), other.astype(np.float64), span_of(baseline)
    measure_of: dict[str, Callable[[], float]] = {
        "cosine": lambda: measures.cosine(x, y),
        "l2": lambda: measures.l2(x, y),
        "psnr": lambda: measures.psnr(x, y, span),
        "ssim": lambda: measures.ssim(as_planes(x), as_planes(y), span),
        "vmaf": lambda: vmaf(as_frame(baseline), as_frame(other)),
    }
    pair = Pair(name, dict.fromkeys(METRICS), {})
    for metric, measure in measure_of.items():
        try:
            with np.errstate(all="ignore"):
                value = measure()
            if not (math.isfinite(value) or (metric == "psnr" and value > 0)):
                raise measures.UndefinedError("the values overflow float64")
            pair.scores[metric] = value
        except measures.UndefinedError as why:
            pair.absent[metric] = str(why)
    return pair
