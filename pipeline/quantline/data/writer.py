"""Writing binary calibration samples into a folder that may also hold the user's files."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from quantline.data.checks import check_brightness, check_values
from quantline.data.images import ImageReader
from quantline.errors import QuantlineError
from quantline.files import (
    file_digest,
    lock_for,
    remove_leftovers,
    shown,
    staging,
    write_atomically,
)
from quantline.parallel import ordered_map
from quantline.progress import Progress
from quantline.signature import Array

MANIFEST = ".quantline-samples.json"
FORMAT_VERSION = 1


class SampleFolder:
    """A folder whose manifest has the hash of each file we wrote. No other file is touched."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._read_manifest()

    def _read_manifest(self) -> None:
        self._recipe: str | None = None
        self._written: dict[str, list[str]] = {}
        with suppress(OSError, ValueError, KeyError, TypeError):
            manifest = json.loads((self.folder / MANIFEST).read_text("utf-8"))
            self._recipe, self._written = manifest["recipe"], dict(manifest["files"])

    @property
    def files(self) -> list[Path]:
        return [self.folder / name for name in self._written]

    def holds(self, recipe: str) -> bool:
        return self._recipe == recipe and all(map(self._is_ours, self._written))

    def write(
        self,
        reader: ImageReader,
        batches: Sequence[Sequence[Path]],
        raw_type: str,
        recipe: str,
        progress: Progress,
    ) -> None:
        """Write the samples, aside first, so that a bad image leaves the folder as it was."""
        with FileLock(lock_for(self.folder)):
            self._read_manifest()  # another run may have written since
            remove_leftovers(self.folder / "samples")
            with staging(self.folder / "samples") as aside:
                self._adopt(_stage(reader, batches, raw_type, aside, progress), recipe)

    def _adopt(self, staged: Sequence[Path], recipe: str) -> None:
        fresh = {path.name: [file_digest(path)] for path in staged}
        for name, digests in fresh.items():
            path = self.folder / name
            if path.exists() and not self._is_ours(name) and file_digest(path) not in digests:
                raise QuantlineError(
                    f"{shown(path)} was not written by Quantline, or was changed since, and a new "
                    "sample would replace it. Move it away, or choose another cal_data_dir."
                )
        # Until the swap ends, both the old and the new content of a file count as ours.
        either = {name: self._written.get(name, []) + digests for name, digests in fresh.items()}
        self._save(None, self._written | either)
        for name in self._written.keys() - fresh.keys():
            if self._is_ours(name):
                (self.folder / name).unlink()
        for path in staged:
            path.replace(self.folder / path.name)
        self._save(recipe, fresh)

    def _is_ours(self, name: str) -> bool:
        path = self.folder / name
        listed = self._written.get(name, []) if path.name == name else []
        return bool(listed) and path.is_file() and file_digest(path) in listed

    def _save(self, recipe: str | None, files: dict[str, list[str]]) -> None:
        manifest = {"format_version": FORMAT_VERSION, "recipe": recipe, "files": files}
        write_atomically(self.folder / MANIFEST, json.dumps(manifest, indent=1))
        self._recipe, self._written = recipe, files


def _stage(
    reader: ImageReader,
    batches: Sequence[Sequence[Path]],
    raw_type: str,
    folder: Path,
    progress: Progress,
) -> list[Path]:
    shape = reader.spec.shape
    suffix = ".npy" if shape is None or None in shape[1:] else ".bin"  # raw files have no shape
    paths = [folder / f"{n:04}_{batch[0].stem[:60]}{suffix}" for n, batch in enumerate(batches)]

    def write_one(number: int) -> float:
        array = reader.read(batches[number])
        check_values(reader.spec, array, batches[number][0])
        peak = float(array.max())
        if np.dtype(raw_type).kind != "f":
            array = _as_integers(array, raw_type, reader.spec.is_image, batches[number][0])
        if suffix == ".npy":
            np.save(paths[number], array.astype(raw_type))
        else:
            array.astype(raw_type).tofile(paths[number])
        return peak

    peaks = ordered_map(write_one, range(len(batches)))
    peak = max(progress.track(peaks, len(batches), "writing samples"))
    check_brightness(reader.spec, peak, batches[0][0].parent)
    return paths


def _as_integers(array: Array, raw_type: str, is_image: bool, source: Path) -> Array:
    limits = np.iinfo(np.dtype(raw_type).type)
    rounded = np.clip(np.rint(array), 0, 255) if is_image else np.rint(array)
    fractions_lost = not is_image and np.abs(array).max() < 8 and not np.array_equal(array, rounded)
    if rounded.min() < limits.min or rounded.max() > limits.max or fractions_lost:
        raise QuantlineError(
            f"{shown(source)} comes out of preprocessing as {array.min():.4g} to "
            f"{array.max():.4g}, which {raw_type} cannot hold. Set cal_data_type: float32."
        )
    return np.asarray(rounded)
