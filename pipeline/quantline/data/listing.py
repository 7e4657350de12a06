"""Finding the sample files in a folder."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from quantline.data.sentences import is_text, read_sentences
from quantline.errors import QuantlineError
from quantline.files import STAGES_FOLDER, shown, unreadable
from quantline.signature import InputSpec

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"})
# Lossy formats are listed so that they are not taken for raw tensors.
SOUND_SUFFIXES = frozenset({".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a"})
ALL = 2**62  # as a limit
_STRAY_SUFFIXES = (
    *(".txt", ".md", ".html", ".log"),  # documents
    *(".json", ".csv", ".xml", ".yaml", ".yml", ".ini", ".list", ".lst"),  # labels and settings
    *(".tsv", ".jsonl"),  # lists of files
    *(".onnx", ".py", ".sh"),  # models and scripts
)
_STRAY_NAMES = frozenset({"thumbs.db", "__macosx", "readme", "license", "labels"})
_Listed = TypeVar("_Listed")


@dataclass(frozen=True)
class Listing:
    files: list[Path]
    notes: list[str]


def natural_key(path: Path) -> list[int | str]:
    """Return a key that sorts 2.bin before 10.bin."""
    parts = re.split(r"(\d+)", path.as_posix())
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


def list_images(folder: Path, limit: int) -> Listing:
    """List at most `limit` images, spread evenly over the folder and its subfolders."""
    images, others, strays = _scan(folder)
    if not images:
        remedy = "If it holds tensors, use it as cal_data_dir with preprocess_on: false."
        raise QuantlineError(
            f"{shown(folder)} holds no images. Put 20 to 100 JPEG, PNG, BMP, TIFF or WebP files "
            f"there. {remedy if others else ''}".strip()
        )
    notes = _skipped(folder, len(others) + strays, "that are not images")
    return Listing(_spread(images, limit), notes)


def list_sequences(paths: Sequence[Path], limit: int = ALL) -> Listing | None:
    """List sentences or sound files, which feed all inputs at once. Return None for other data."""
    path, *others = dict.fromkeys(paths)
    if is_text(path) and not path.is_dir():
        sentences, notes = read_sentences(path)
        listing = Listing([sentence.place for sentence in _spread(sentences, limit)], notes)
    elif is_sound(path) and path.is_file():
        listing = Listing([path], [])
    elif sounds := _list_sounds(path, limit):
        listing = sounds
    else:
        return None
    if others:
        raise QuantlineError(
            f"{shown(path)} feeds all of the model's inputs, but {shown(others[0])} is given too. "
            "Give only one."
        )
    return listing


def _list_sounds(folder: Path, limit: int) -> Listing | None:
    images, others, strays = _scan(folder) if folder.is_dir() else ([], [], 0)
    sounds = list(filter(is_sound, others))
    rest = len(images) + len(others) - len(sounds)
    if len(sounds) <= rest:
        return None
    return Listing(_spread(sounds, limit), _skipped(folder, rest + strays, "that are not sound"))


def text_files(folder: Path) -> list[Path]:
    """List the files that could hold sentences, in a folder that holds no other samples."""
    if not folder.is_dir() or any(_scan(folder)[:2]):
        return []
    others = (*_STRAY_NAMES, "vocab", "merges")  # the last two belong to a tokenizer
    return sorted(p for p in folder.iterdir() if is_text(p) and p.stem.lower() not in others)


def _spread(items: Sequence[_Listed], limit: int) -> list[_Listed]:
    count = min(limit, len(items))
    return [items[position * len(items) // count] for position in range(count)]


def list_tensors(folder: Path) -> Listing:
    images, tensors, strays = _scan(folder)
    if images and not tensors:
        raise QuantlineError(
            f"{shown(folder)} holds images, not tensors. To calibrate on images, use a config "
            "with preprocess_on: true and input_type_train (rgb, bgr or gray)."
        )
    if not tensors:
        texts = text_files(folder)
        remedy = f" For sentences, give their file, such as {shown(texts[0])}." if texts else ""
        raise QuantlineError(
            f"{shown(folder)} holds no samples. Put 20 to 100 raw, .npy or .npz files there, "
            f"one sample a file.{remedy}"
        )
    if sounds := list(filter(is_sound, tensors)):
        raise QuantlineError(
            f"{shown(folder)} holds sound files among tensors, first {shown(sounds[0])}. "
            "Keep the two kinds in separate folders."
        )
    notes = _skipped(folder, len(images), "that are images among tensors")
    return Listing(tensors, notes + _skipped(folder, strays, "that are not samples"))


def holds_images(folder: Path) -> bool:
    images, others, _ = _scan(folder)
    return len(images) > len(others)


def input_folders(folder: Path, names: Sequence[str]) -> list[Path]:
    """Return each input's folder: the subfolder named after it, or else `folder` itself."""
    inner = [path for path in folder.glob("*") if not path.name.startswith((".", "__"))]
    for parent in (folder, *(inner if len(inner) == 1 else ())):  # a zip often has one top folder
        found = [parent / name.strip("/") for name in names]
        if all(map(os.path.isdir, found)):  # Path.is_dir raises for a name too long for a file
            return found
    if len(names) > 1 and not all(p.suffix.lower() == ".npz" for p in list_tensors(folder).files):
        raise QuantlineError(
            f"one folder is given for the model's {len(names)} inputs: {'; '.join(names)}. Give "
            'one for each (as `a; b` in a config, or -c "input;DIR" for each); or one with a '
            "subfolder named after each input; or one of .npz files."
        )
    return [folder] * len(names)


def pair_up(listings: Sequence[Sequence[Path]]) -> list[tuple[Path, ...]]:
    """Match the inputs' files into samples: by file stem, else by natural order."""
    if len({len(files) for files in listings}) > 1:
        counts = ", ".join(f"{len(files)} in {shown(files[0].parent)}" for files in listings)
        raise QuantlineError(
            f"The inputs have unequal numbers of samples: {counts}. "
            "Give every input one file for each sample."
        )
    by_stem = [{path.stem: path for path in files} for files in listings]
    if len(by_stem[0]) == len(listings[0]) and all(s.keys() == by_stem[0].keys() for s in by_stem):
        return [tuple(files[stem] for files in by_stem) for stem in by_stem[0]]
    return list(zip(*listings, strict=True))


def _scan(folder: Path) -> tuple[list[Path], list[Path], int]:
    """Return the images, the possible tensor files, and the count of files that are neither."""
    if not folder.is_dir():
        cause = "is not a folder" if folder.exists() else "does not exist"
        raise QuantlineError(
            f"{shown(folder)} {cause}. Give the folder that holds the samples, or a .txt, .csv, "
            ".tsv or .jsonl file of sentences; in a config, a relative path starts at the config's "
            "own folder."
        )
    images: list[Path] = []
    others: list[Path] = []
    strays = 0
    for path in sorted(_files_under(folder, set()), key=natural_key):
        parts = [part.lower() for part in path.relative_to(folder).parts]
        is_stray = path.suffix.lower() in _STRAY_SUFFIXES or path.name.endswith(".onnx.data")
        if is_stray or _STRAY_NAMES.intersection(parts):
            strays += 1
        else:
            (images if is_image(path) else others).append(path)
    return images, others, strays


def _files_under(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield all files but hidden ones and our working folders'. Follow links to a folder once."""
    visited.add(folder.resolve())
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise unreadable(folder, error, "Check its permissions.") from error
    for path in paths:
        if not path.is_dir():
            yield path
        elif path.resolve() not in visited and not (path / STAGES_FOLDER).is_dir():
            yield from _files_under(path, visited)


def _skipped(folder: Path, count: int, kind: str) -> list[str]:
    return [f"Skipped {count} file(s) in {shown(folder)} {kind}."] if count else []


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_sound(path: Path) -> bool:
    return path.suffix.lower() in SOUND_SUFFIXES


def list_all(folder: Path) -> Listing:
    if sounds := _list_sounds(folder, ALL):
        return sounds
    return list_images(folder, ALL) if holds_images(folder) else list_tensors(folder)


def list_inputs(folders: Sequence[Path], inputs: Sequence[InputSpec]) -> list[Listing]:
    """List each input's files, from a folder for each or from one that holds them all."""
    names = [spec.name for spec in inputs]
    if sequences := list_sequences(folders):
        return [sequences] * len(names)
    if len(folders) == 1:
        folders = input_folders(folders[0], names)
    if len(folders) != len(names):
        raise QuantlineError(
            f"{len(folders)} folders ({'; '.join(map(shown, folders))}) are given for the model's "
            f"{len(names)} input(s): {'; '.join(names)}. Give one for each, in that order."
        )
    return list(map(list_all, folders))
