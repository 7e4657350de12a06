"""The one loader: from files to samples, for calibration, evaluation and `infer` alike."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from quantline.data.archive import Archives
from quantline.data.checks import check_brightness, check_values
from quantline.data.images import ImageReader
from quantline.data.listing import input_folders, is_image, list_all, pair_up
from quantline.data.samples import Item, Reader, Sample, Sources, batches
from quantline.data.tensors import TensorReader
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.parallel import ordered_map
from quantline.signature import Array, InputSpec
from quantline_transformers import Transformer

STRETCHED = (
    "Images were stretched to the input's size. "
    "Listing the transformers used in training is more faithful."
)


@dataclass(frozen=True)
class ReadOptions:
    """How the config says to read files."""

    read_mode: str
    make_transformers: Callable[[], Sequence[Transformer]]
    raw_types: Sequence[str | None]  # for each input
    raw_types_may_differ: bool = False  # then a type that does not fit a file's size is dropped

    def image_reader(self, spec: InputSpec) -> ImageReader:
        chain = self.make_transformers()
        spec = spec if chain else replace(spec, samples_are_normalized=False)
        return ImageReader(spec, self.read_mode, chain)


class Dataset:
    """Images or tensor files for each of a model's inputs. `columns` holds each input's files.

    `as_named` turns the path of an unpacked file into the one that the user knows.
    """

    def __init__(
        self,
        inputs: Sequence[InputSpec],
        columns: Sequence[Sequence[Path]],
        options: ReadOptions,
        as_named: Callable[[str], str] = str,
    ) -> None:
        self.notes: list[str] = []  # on how the files are read
        self._options, self._is_only_input = options, len(inputs) == 1
        self._readers = list(map(self._reader, inputs, columns, options.raw_types))
        self._checked = list(map(_CheckedReader, self._readers))
        self._rows, self._as_named = pair_up(columns), as_named

    @cached_property
    def items(self) -> list[Item]:
        paths = [Path(self._as_named(str(row[0]))).absolute() for row in self._rows]
        root = os.path.commonpath([path.parent for path in paths])
        return list(map(Item, (path.relative_to(root).as_posix() for path in paths), self._rows))

    def sources(self) -> list[Sources]:
        """Return what each calibration sample is read from."""
        columns = zip(self._readers, zip(*self._rows, strict=True), strict=True)
        grouped = [batches(files, _files_in_a_sample(reader)) for reader, files in columns]
        return [list(zip(self._readers, row, strict=True)) for row in zip(*grouped, strict=False)]

    def samples(self, items: Sequence[Item], input_batch: int = 1) -> list[Sample]:
        """Batch the items for scoring. Their values are checked as they are read."""
        gathered = min(map(_files_in_a_sample, self._readers))
        size = gathered * input_batch

        def part(group: Sequence[Item]) -> Sources:
            return [(r, [item.paths[n] for item in group]) for n, r in enumerate(self._checked)]

        return [
            Sample(list(map(part, batches(batch, gathered))), items=batch[: len(items) - n * size])
            for n, batch in enumerate(batches(items, size))
        ]

    def content_of(self, item: Item) -> tuple[str, ...]:
        """Return a hash of each input's values, for an item that has been read."""
        return tuple(r.hashes[path] for r, path in zip(self._checked, item.paths, strict=True))

    def contents(self) -> set[tuple[str, ...]]:
        """Read every item, and return what `content_of` gives for each."""
        list(ordered_map(lambda sample: bool(sample.feed()), self.samples(self.items)))
        return set(map(self.content_of, self.items))

    def brightness_warnings(self) -> list[str]:
        """Warn if all that has been read looks scaled wrongly. One dark photo is no error."""
        warnings = []
        for reader, path in zip(self._checked, self._rows[0], strict=True):
            try:
                check_brightness(reader.spec, max(reader.peaks), path.parent)
            except QuantlineError as doubt:
                warnings.append(str(doubt))
        return warnings

    def _reader(self, spec: InputSpec, files: Sequence[Path], raw_type: str | None) -> Reader:
        if is_image(files[0]):
            images = self._options.image_reader(spec)
            self.notes += [STRETCHED] * (not images.chain and STRETCHED not in self.notes)
            return images
        reader = TensorReader(spec, files, raw_type, self._is_only_input)
        if raw_type and self._options.raw_types_may_differ:
            with suppress(QuantlineError):
                reader.read(files[:1])
                return reader
            reader = TensorReader(spec, files, None, self._is_only_input)
        self.notes += reader.notes
        return reader


class _CheckedReader:
    """A reader that refuses bad values, and notes each file's hash and largest value."""

    def __init__(self, reader: Reader) -> None:
        self.spec, self._reader = reader.spec, reader
        self.hashes: dict[Path, str] = {}
        self.peaks = [0.0]

    def read(self, paths: Sequence[Path]) -> Array:
        array = self._reader.read(paths)
        check_values(self.spec, array, paths[0])
        self.peaks.append(float(array.max(initial=0)))
        for path, row in zip(paths, self.spec.stored(array).reshape(len(paths), -1), strict=True):
            self.hashes[path] = hashlib.sha256(row.tobytes()).hexdigest()
        return array


def _files_in_a_sample(reader: Reader) -> int:
    """Count a sample's files: images are gathered into a batch, and a tensor file holds one."""
    return reader.batch_size if isinstance(reader, ImageReader) else 1


def datasets_of(
    inputs: Sequence[InputSpec], paths: Sequence[Path], options: ReadOptions, archives: Archives
) -> list[Dataset]:
    """Open the files, folders and zips of a command line. Images among tensors give two sets."""
    paths = list(map(archives.folder, paths))
    opened = partial(Dataset, inputs, options=options, as_named=archives.as_named)
    for path in paths:
        if not path.exists():
            raise QuantlineError(
                f"{shown(path)} does not exist. Give an image, a tensor file or a folder of them."
            )
    names = [spec.name for spec in inputs]
    if len(names) > 1 and len(paths) == 1 and paths[0].is_dir():
        paths = input_folders(paths[0], names)
    columns = [list_all(path).files if path.is_dir() else [path] for path in paths]
    files = list(dict.fromkeys(file for column in columns for file in column))
    if len(names) == 1:
        groups = ([f for f in files if is_image(f)], [f for f in files if not is_image(f)])
        return [opened([group]) for group in groups if group]
    if all(file.suffix.lower() == ".npz" for file in files):
        return [opened([files] * len(names))]
    if len(paths) != len(names):
        raise QuantlineError(
            f"The model has {len(names)} inputs: {'; '.join(names)}. Give a file or a folder for "
            "each, in that order; or .npz files; or a folder with a subfolder named after each."
        )
    return [opened(columns)]
