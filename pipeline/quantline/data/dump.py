"""Saving what a model is fed as .npy files, to look at it or replay it elsewhere."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from quantline.data.samples import Sample
from quantline.files import replacing
from quantline.signature import Array


def dump_samples(samples: Iterable[Sample], folder: Path) -> None:
    """Write a subfolder for each input. Names hold the sample's hash, so reruns add no copies."""
    for sample in samples:
        for name, array in sample.feed().items():
            path = folder / file_name(name) / f"{sample.path.stem[:60]}_{sample.digest[:8]}.npy"
            save_array(path, array)


def save_array(path: Path, array: Array) -> None:
    with replacing(path) as temporary, temporary.open("wb") as stream:
        np.save(stream, array)


def file_name(tensor: str) -> str:
    """Make a file's name of a tensor's, which may hold slashes, colons and dots."""
    return re.sub(r"[^\w-]", "_", tensor)[:100]
