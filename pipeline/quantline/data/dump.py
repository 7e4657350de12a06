"""Saving what a model is fed as .npy files, to look at it or replay it elsewhere."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter, ValidationError

from quantline.data.samples import Sample
from quantline.files import replacing, write_atomically
from quantline.signature import Array

_NAMES = TypeAdapter(list[str])


def dump_samples(samples: Sequence[Sample], folder: Path, index: Path) -> None:
    """Write a subfolder for each input, in place of the files that `index` lists."""
    remove_dump(folder, index)
    inputs = [reader.spec.name for reader, _ in samples[0].parts[0]]
    # Listed first, so that a killed run's files are known too.
    write_atomically(index, _NAMES.dump_json([_name(s, name) for s in samples for name in inputs]))
    for sample in samples:
        for name, array in sample.feed().items():
            save_array(folder / _name(sample, name), array)


def remove_dump(folder: Path, index: Path) -> None:
    """Delete the files that `index` lists, and the folders that this leaves empty."""
    listed: set[str] = set()
    with suppress(FileNotFoundError, ValidationError):
        listed.update(_NAMES.validate_json(index.read_bytes()))
    paths = [p for p in folder.glob("*/*.npy") if p.relative_to(folder).as_posix() in listed]
    for path in paths:
        path.unlink()
    for emptied in (*{path.parent for path in paths}, folder) if paths else ():
        with suppress(OSError):  # it holds the user's files too
            emptied.rmdir()
    index.unlink(missing_ok=True)


def _name(sample: Sample, input_name: str) -> str:
    stem = sample.path.stem[:60].encode(errors="replace").decode()
    return f"{file_name(input_name)}/{stem}_{sample.digest[:8]}.npy"


def save_array(path: Path, array: Array) -> None:
    with replacing(path) as temporary, temporary.open("wb") as stream:
        np.save(stream, array)


def file_name(tensor: str) -> str:
    """Make a file's name of a tensor's, which may hold slashes, colons and dots."""
    return re.sub(r"[^\w-]", "_", tensor)[:100]
