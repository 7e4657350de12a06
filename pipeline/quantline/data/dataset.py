"""The one loader: from files to samples, for calibration, evaluation and `infer` alike."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from quantline.data.archive import Archives
from quantline.data.checks import check_batch, check_brightness
from quantline.data.decoding import depth_notes
from quantline.data.frames import FrameReader, as_sequence, stack_notes
from quantline.data.images import ImageReader
from quantline.data.listing import (
    CHECKED_FOR_DEPTH,
    input_folders,
    is_image,
    is_sound,
    list_all,
    list_sequences,
    pair_up,
)
from quantline.data.samples import Item, Reader, Sample, Sources, batches
from quantline.data.sentences import Sentence, is_place, sentences_at
from quantline.data.sounds import SoundReader, frame_readers, sound_readers
from quantline.data.stacks import cut_notes, cuts_of
from quantline.data.steps import Frames, State, Stepping
from quantline.data.tensors import TensorReader
from quantline.data.tokens import TokenReader, decoding, token_readers
from quantline.errors import QuantlineError
from quantline.files import printable, shown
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
    tokenizer: Path | None = None
    sample_rate: int | None = None
    one_length: bool = False  # sentences or sounds of a dynamic length are padded to the longest
    states: tuple[State, ...] = ()
    cache_flag: InputSpec | None = None  # of a merged decoder
    frame_length: int | None = None
    frame_step: int | None = None

    @property
    def feeds_state(self) -> bool:
        return any(state.input for state in self.states)

    def image_reader(self, spec: InputSpec) -> ImageReader:
        chain = self.make_transformers()
        spec = spec if chain else replace(spec, samples_are_normalized=False)
        return ImageReader(spec, self.read_mode, chain)


class Dataset:
    """The data for a model's inputs. `columns` holds each input's images or tensor files.

    Sound files and the places of sentences feed all inputs, so each column then holds the same.
    `as_named` turns the path of an unpacked file into the one that the user knows. With
    `splits_lone_file`, an only file that fits a dynamic batch is taken for a stack of samples.
    """

    def __init__(
        self,
        inputs: Sequence[InputSpec],
        columns: Sequence[Sequence[Path]],
        options: ReadOptions,
        as_named: Callable[[str], str] = str,
        splits_lone_file: bool = True,
    ) -> None:
        self.notes: list[str] = []  # on how the files are read
        self._options, self._is_only_input = options, len(inputs) == 1
        self.sentences = sentences_at(columns[0]) if is_place(columns[0][0]) else {}
        self.has_sequences = bool(self.sentences) or is_sound(columns[0][0])
        self._stepping = Stepping(options.states)
        if self.has_sequences:
            self._readers = self._sequence_readers(inputs, columns[0])
        elif options.feeds_state:
            columns = self._read_frames(inputs, columns)
        else:
            self._readers = list(map(self._reader, inputs, columns, options.raw_types))
            columns = self._arranged(inputs, columns, splits_lone_file)
        self._checked = list(map(_CheckedReader, self._readers))
        self._rows, self._as_named = pair_up(columns), as_named

    @cached_property
    def items(self) -> list[Item]:
        return list(self._row_of)

    @cached_property
    def _row_of(self) -> dict[Item, tuple[Path, ...]]:
        paths = [Path(self._as_named(str(row[0]))).absolute() for row in self._rows]
        root = os.path.commonpath([path.parent for path in paths])
        names = (printable(path.relative_to(root).as_posix()) for path in paths)
        return {self._item(name, row): row for name, row in zip(names, self._rows, strict=True)}

    def _item(self, name: str, row: tuple[Path, ...]) -> Item:
        if (sentence := self.sentences.get(row[0])) and self._options.tokenizer:
            return Item(name, (sentence.file, self._options.tokenizer), sentence.text)
        readers = (r.sequences if isinstance(r, FrameReader) else r for r in self._readers)
        places = zip(readers, row, strict=True)
        return Item(
            name, tuple(r.file_of(p) if isinstance(r, TensorReader) else p for r, p in places)
        )

    @property
    def image_reader(self) -> ImageReader | None:
        """How images become the first input that takes them."""
        return next((reader for reader in self._readers if isinstance(reader, ImageReader)), None)

    def sentence_of(self, item: Item) -> Sentence:
        return self.sentences[self._row_of[item][0]]

    def calibration_samples(self) -> list[Sample]:
        """Batch all the data. Only sentences and sounds are scored item by item."""
        if self.has_sequences:
            return self._batched(self.items, self._readers, input_batch=1)
        columns = zip(self._readers, zip(*self._rows, strict=True), strict=True)
        grouped = [batches(files, _files_in_a_sample(reader)) for reader, files in columns]
        rows = zip(*grouped, strict=False)
        parts = ([list(zip(self._readers, row, strict=True))] for row in rows)
        return [Sample(part, stepping=self._stepping) for part in parts]

    def samples(self, items: Sequence[Item], input_batch: int = 1) -> list[Sample]:
        """Batch the items for scoring. Their values are checked as they are read."""
        return self._batched(items, self._checked, input_batch)

    def _batched(
        self, items: Sequence[Item], readers: Sequence[Reader], input_batch: int
    ) -> list[Sample]:
        gathered = min(map(_files_in_a_sample, self._readers))
        size = gathered * input_batch

        def part(group: Sequence[Item]) -> Sources:
            return [(r, [self._row_of[item][n] for item in group]) for n, r in enumerate(readers)]

        return [
            Sample(
                list(map(part, batches(batch, gathered))),
                items=batch[: len(items) - n * size],
                stepping=self._stepping,
            )
            for n, batch in enumerate(batches(items, size))
        ]

    def content_of(self, item: Item) -> tuple[str, ...]:
        """Return a hash of each input's values, for an item that has been read."""
        if item.text is not None:  # its padding depends on the other sentences
            return (item.text,)
        places = zip(self._checked, self._row_of[item], strict=True)
        return tuple(reader.hashes[place] for reader, place in places)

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

    def _sequence_readers(self, inputs: Sequence[InputSpec], files: Sequence[Path]) -> list[Reader]:
        options = self._options
        readers: Sequence[Reader]
        if self.sentences and options.tokenizer:
            if options.feeds_state:
                self._stepping = decoding(inputs, options.states, options.cache_flag)
            readers, notes = token_readers(
                inputs, self.sentences, options.tokenizer, options.one_length, self._stepping
            )
        elif self.sentences:
            raise QuantlineError(
                f"{shown(self.sentences[files[0]].file)} holds text, which needs the key "
                "tokenizer. Add `tokenizer: tokenizer.json` under preprocess_parameters, or pass "
                "--set tokenizer=FILE."
            )
        elif options.sample_rate and (
            options.feeds_state or options.frame_length or options.frame_step
        ):
            self._stepping, notes = Frames(options.states), []
            sizes = options.frame_length, options.frame_step
            readers = frame_readers(inputs, options.sample_rate, *sizes)
        elif options.sample_rate:
            readers, notes = sound_readers(inputs, files, options.sample_rate, options.one_length)
        else:
            raise QuantlineError(
                f"{shown(files[0])} is a sound file, which needs the key sample_rate: the rate "
                "that the model was trained on. Add it under preprocess_parameters, or pass it as "
                "in --set sample_rate=16000."
            )
        self.notes += notes
        return list(readers)

    def _read_frames(
        self, inputs: Sequence[InputSpec], columns: Sequence[Sequence[Path]]
    ) -> list[Sequence[Path]]:
        """Make the readers of sequences of tensors. Return each input's files or places."""
        if is_image(first := columns[0][0]):
            raise QuantlineError(
                f"{shown(first)} is one image, and a model with state takes sequences. Save each "
                "sequence's steps as one .npy file."
            )
        specs = [as_sequence(spec, files[0]) for spec, files in zip(inputs, columns, strict=True)]
        for spec, sequence, files in zip(inputs, specs, columns, strict=True):
            self.notes += stack_notes(spec, sequence, files[0])
        readers = [
            TensorReader(s, files, None, False) for s, files in zip(specs, columns, strict=True)
        ]
        cuts = cuts_of(specs, [reader.shapes for reader in readers], splits_lone_file=False)
        self._readers, self._stepping = (
            [*map(FrameReader, inputs, readers)],
            Frames(self._options.states),
        )
        return [reader.arrange(cut) for reader, cut in zip(readers, cuts, strict=True)]

    def _reader(self, spec: InputSpec, files: Sequence[Path], raw_type: str | None) -> Reader:
        if is_image(files[0]):
            images = self._options.image_reader(spec)
            self.notes += [STRETCHED] * (not images.chain and STRETCHED not in self.notes)
            return images
        if raw_type and self._options.raw_types_may_differ:
            with suppress(QuantlineError):
                return TensorReader(spec, files, raw_type, self._is_only_input)
            raw_type = None
        reader = TensorReader(spec, files, raw_type, self._is_only_input)
        self.notes += reader.notes
        return reader

    def _arranged(
        self, inputs: Sequence[InputSpec], columns: Sequence[Sequence[Path]], splits_lone_file: bool
    ) -> list[Sequence[Path]]:
        """Put the places of each stack's rows in place of its file."""
        shapes = [
            reader.shapes if isinstance(reader, TensorReader) else dict.fromkeys(files)
            for reader, files in zip(self._readers, columns, strict=True)
        ]
        arranged = list(columns)
        for index, cut in enumerate(cuts_of(inputs, shapes, splits_lone_file)):
            if isinstance(reader := self._readers[index], TensorReader):
                arranged[index] = reader.arrange(cut)
                self.notes += cut_notes(reader.spec, shapes[index], cut)
        return arranged


class _CheckedReader:
    """A reader that refuses bad values, and notes each file's hash and largest value."""

    def __init__(self, reader: Reader) -> None:
        self.spec, self._reader = reader.spec, reader
        self.hashes: dict[Path, str] = {}
        self.peaks = [0.0]

    def read(self, paths: Sequence[Path]) -> Array:
        array = self._reader.read(paths)
        check_batch(self.spec, array, paths)
        self.peaks.append(float(array.max(initial=0)))
        for path, row in zip(paths, self.spec.stored(array).reshape(len(paths), -1), strict=True):
            self.hashes[path] = hashlib.sha256(row.tobytes()).hexdigest()
        return array


def _files_in_a_sample(reader: Reader) -> int:
    """Count the files, or the rows of a stack, that are gathered into one sample."""
    if isinstance(reader, ImageReader | TokenReader | SoundReader | TensorReader):
        return reader.batch_size
    return 1


def datasets_of(
    inputs: Sequence[InputSpec], paths: Sequence[Path], options: ReadOptions, archives: Archives
) -> list[Dataset]:
    """Open the files, folders and zips of a command line. Images among tensors give two sets."""
    paths = list(map(archives.folder, paths))
    opened = partial(
        Dataset, inputs, options=options, as_named=archives.as_named, splits_lone_file=False
    )
    for path in paths:
        if not path.exists():
            raise QuantlineError(
                f"{shown(path)} does not exist. Give an image, a sound or a tensor file, a folder "
                "of them, or a file of sentences."
            )
    names = [spec.name for spec in inputs]
    listings = [list_sequences([path]) for path in paths]
    if sequences := [listing for listing in listings if listing]:
        files = list(dict.fromkeys(file for listing in sequences for file in listing.files))
        if len(sequences) < len(paths) or len(set(map(is_place, files))) > 1:
            raise QuantlineError(
                "Sentences, sound files and other samples cannot be mixed. Give one kind at a time."
            )
        dataset = opened([files] * len(names))
        dataset.notes += [note for listing in sequences for note in listing.notes]
        return [dataset]
    if len(names) > 1 and len(paths) == 1 and paths[0].is_dir():
        paths = input_folders(paths[0], names)
    columns = [list_all(path).files if path.is_dir() else [path] for path in paths]
    files = list(dict.fromkeys(file for column in columns for file in column))
    if len(names) == 1:
        groups = ([f for f in files if is_image(f)], [f for f in files if not is_image(f)])
        datasets = [opened([group]) for group in groups if group]
        datasets[0].notes += depth_notes(groups[0][:CHECKED_FOR_DEPTH])
        return datasets
    if all(file.suffix.lower() == ".npz" for file in files):
        return [opened([files] * len(names))]
    if len(paths) != len(names):
        raise QuantlineError(
            f"The model has {len(names)} inputs: {'; '.join(names)}. Give a file or a folder for "
            "each, in that order; or .npz files; or a folder with a subfolder named after each."
        )
    return [opened(columns)]
