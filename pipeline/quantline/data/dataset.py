"""Any number of images or tensor files, fed in the batches that the model takes."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from quantline.config.consistency import item_for
from quantline.config.schema import Config
from quantline.data.checks import check_brightness, check_values
from quantline.data.images import ImageReader
from quantline.data.listing import (
    IMAGE_SUFFIXES,
    Listing,
    holds_images,
    input_folders,
    list_images,
    list_tensors,
    pair_up,
)
from quantline.data.samples import Reader, batches, joined
from quantline.data.tensors import TensorReader
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.parallel import ordered_map
from quantline.runtime.onnxruntime import Runner
from quantline.signature import Array, Feed, InputSpec

Outputs = dict[str, Array]


@dataclass(frozen=True)
class Item:
    """One image, or one tensor file for each input."""

    name: str
    paths: tuple[Path, ...]

    @property
    def path(self) -> Path:
        return self.paths[0]


@dataclass(frozen=True)
class Inference:
    item: Item
    outputs: list[Outputs]  # of each model
    content: str  # a hash of what was fed


class Dataset:
    """Holds paths only. `columns` has the files of each input."""

    def __init__(
        self, config: Config, inputs: Sequence[InputSpec], columns: Sequence[Sequence[Path]]
    ) -> None:
        self.notes: list[str] = []
        self._readers = [
            self._image_reader(config, spec)
            if is_image(files[0])
            else self._tensor_reader(config, inputs, index, files)
            for index, (spec, files) in enumerate(zip(inputs, columns, strict=True))
        ]
        rows = pair_up(columns)
        self.root = Path(os.path.commonpath([row[0].absolute().parent for row in rows]))
        self.items = [
            Item(row[0].absolute().relative_to(self.root).as_posix(), row) for row in rows
        ]
        # A tensor file holds the whole batch of input_shape; images are gathered into it.
        self._gathered = min(
            len(reader.batches(files[:1])[0]) if isinstance(reader, ImageReader) else 1
            for reader, files in zip(self._readers, columns, strict=True)
        )
        self._input_batch = config.input_parameters.input_batch

    def run(self, models: Sequence[Runner]) -> Iterator[Inference]:
        """Each item once, in order: what fills up the last batch is dropped."""
        size = self._gathered * self._input_batch
        peaks = np.zeros(len(self._readers))

        def run_batch(batch: Sequence[Item]) -> tuple[list[Inference], Array]:
            parts = [self._read(part) for part in batches(batch, self._gathered)]
            feed = joined([self._feed(part) for part in parts])
            results = [model.run(feed) for model in models]
            contents = [content for part in parts for content in self._contents(part)]
            inferences = [
                Inference(item, [_share(r, feed, row, size) for r in results], contents[row])
                for row, item in enumerate(batch)
            ]
            return inferences, np.max([[a.max(initial=0) for a in part] for part in parts], axis=0)

        for number, (inferences, peak) in enumerate(
            ordered_map(run_batch, batches(self.items, size))
        ):
            peaks = np.maximum(peaks, peak)
            yield from inferences[: len(self.items) - number * size]
        for reader, highest, path in zip(self._readers, peaks, self.items[0].paths, strict=True):
            try:
                check_brightness(reader.spec, float(highest), path.parent)
            except QuantlineError as doubt:  # one dark photo is a fair thing to try
                self.notes.append(str(doubt))

    def first_outputs(self, original: Runner) -> Outputs:
        """Of the user's own model, which has no input adapter, on the first item."""
        arrays = self._read(batches(self.items[: self._gathered], self._gathered)[0])
        pairs = zip(self._readers, arrays, strict=True)
        feed = {reader.spec.name: reader.spec.for_original(array) for reader, array in pairs}
        return _share(original.run(feed), feed, 0, self._gathered)

    def contents(self) -> set[str]:
        parts = ordered_map(self._read, batches(self.items, self._gathered))
        return {content for part in parts for content in self._contents(part)}

    def _read(self, items: Sequence[Item]) -> list[Array]:
        arrays = []
        for index, reader in enumerate(self._readers):
            arrays.append(reader.read([item.paths[index] for item in items]))
            check_values(reader.spec, arrays[-1], items[0].paths[index])
        return arrays

    def _feed(self, arrays: Sequence[Array]) -> Feed:
        pairs = zip(self._readers, arrays, strict=True)
        return {reader.spec.name: reader.spec.for_runtime(array) for reader, array in pairs}

    def _contents(self, arrays: Sequence[Array]) -> list[str]:
        hashes = [hashlib.sha256() for _ in range(self._gathered)]
        for reader, array in zip(self._readers, arrays, strict=True):
            rows = reader.spec.stored(array).reshape(self._gathered, -1)
            for content, row in zip(hashes, rows, strict=True):
                content.update(row.tobytes())
        return [content.hexdigest() for content in hashes]

    def _image_reader(self, config: Config, spec: InputSpec) -> Reader:
        settings = config.preprocess_parameters
        if not settings.transformers:
            spec = replace(spec, samples_are_normalized=False)
            self.notes.append(
                "Images were stretched to the input's size. "
                "Listing the transformers used in training is more faithful."
            )
        chain = [step.build(config.folder) for step in settings.transformers]
        return ImageReader(spec, settings.read_mode, chain)

    def _tensor_reader(
        self, config: Config, inputs: Sequence[InputSpec], index: int, files: Sequence[Path]
    ) -> Reader:
        """Raw files have cal_data_type if that fits their size, and else the type that does."""
        spec, is_only_input = inputs[index], len(inputs) == 1
        if raw_type := item_for(config.calibration_parameters.cal_data_type, index):
            reader = TensorReader(spec, files, raw_type, is_only_input)
            try:
                reader.read(files[:1])
            except QuantlineError:
                pass
            else:
                return reader
        reader = TensorReader(spec, files, None, is_only_input)
        self.notes += reader.notes
        return reader


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def list_all(folder: Path) -> Listing:
    return list_images(folder, limit=2**62) if holds_images(folder) else list_tensors(folder)


def list_inputs(folders: Sequence[Path], inputs: Sequence[InputSpec]) -> list[Listing]:
    """From a folder for each input, or from one that holds them all."""
    names = [spec.name for spec in inputs]
    if len(folders) == 1:
        folders = input_folders(folders[0], names)
    if len(folders) != len(names):
        raise QuantlineError(
            f"{len(folders)} folders ({'; '.join(map(shown, folders))}) are given for the model's "
            f"{len(names)} input(s): {'; '.join(names)}. Give one for each, in that order."
        )
    return list(map(list_all, folders))


def _share(outputs: Outputs, feed: Feed, row: int, rows: int) -> Outputs:
    """One item's part of a batch. An output whose first axis is not the batch stays whole."""
    if rows == 1:
        return outputs
    fed = {len(array) for array in feed.values() if array.ndim and len(array) % rows == 0}
    return {
        name: np.split(output, rows)[row]
        if isinstance(output, np.ndarray) and output.ndim and len(output) in fed
        else output
        for name, output in outputs.items()
    }
