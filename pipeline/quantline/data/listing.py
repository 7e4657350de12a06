"""Finding the sample files in a folder."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from quantline.data.decoding import depth_notes
from quantline.data.sentences import is_text, read_sentences
from quantline.data.strays import (
    NUMPY_SUFFIXES,
    STRAY_NAMES,
    files_under,
    is_litter,
    is_stray,
    likely_tensors,
)
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.signature import InputSpec

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"})
# Lossy formats are listed so that they are not taken for raw tensors.
SOUND_SUFFIXES = frozenset({".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a"})
ALL = 2**62  # as a limit
CHECKED_FOR_DEPTH = 16  # images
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
            f"there.{_found(strays)} {remedy if others else ''}".strip()
        )
    notes = _skipped(folder, others + strays, "that are not images")
    notes += depth_notes(_spread(images, CHECKED_FOR_DEPTH))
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
    images, others, strays = _scan(folder) if folder.is_dir() else ([], [], [])
    sounds = list(filter(is_sound, others))
    rest = images + [path for path in others if not is_sound(path)]
    if len(sounds) <= len(rest):
        return None
    return Listing(_spread(sounds, limit), _skipped(folder, rest + strays, "that are not sound"))


def text_files(folder: Path) -> list[Path]:
    """List the files that could hold sentences, in a folder that holds no other samples."""
    if not folder.is_dir() or any(_scan(folder)[:2]):
        return []
    others = (*STRAY_NAMES, "vocab", "merges")  # the last two belong to a tokenizer
    texts = (path for path in folder.iterdir() if is_text(path) and not is_litter(path.name))
    return sorted(path for path in texts if path.stem.lower() not in others)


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
            f"or one that stacks them all.{remedy or _found(strays)}"
        )
    if sounds := list(filter(is_sound, tensors)):
        raise QuantlineError(
            f"{shown(folder)} holds sound files among tensors, first {shown(sounds[0])}. "
            "Keep the two kinds in separate folders."
        )
    kept = likely_tensors(tensors)
    strays += sorted(set(tensors).difference(kept))
    notes = _skipped(folder, images, "that are images among tensors")
    return Listing(kept, notes + _skipped(folder, strays, "that are not samples"))


def holds_images(folder: Path) -> bool:
    images, others, _ = _scan(folder)
    return len(images) > len(others)


def input_folders(folder: Path, names: Sequence[str]) -> list[Path]:
    """Return each input's folder: the subfolder or .npy file named after it, or else `folder`."""
    inner = [path for path in folder.glob("*") if not is_litter(path.name)]
    for parent in (folder, *(inner if len(inner) == 1 else ())):  # a zip often has one top folder
        found = [parent / name.strip("/") for name in names]
        if all(map(os.path.isdir, found)):  # Path.is_dir raises for a name too long for a file
            return found
        stacks = [parent / f"{name.strip('/')}.npy" for name in names]
        if len(names) > 1 and all(map(os.path.isfile, stacks)):
            return stacks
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
            f"The inputs have unequal numbers of samples: {counts}. Give every input as many."
        )
    # The row of a stack follows its suffix.
    by_stem = [{(p.stem, p.suffix.partition(":")[2]): p for p in files} for files in listings]
    if len(by_stem[0]) == len(listings[0]) and all(s.keys() == by_stem[0].keys() for s in by_stem):
        return [tuple(files[stem] for files in by_stem) for stem in by_stem[0]]
    return list(zip(*listings, strict=True))


def _scan(folder: Path) -> tuple[list[Path], list[Path], list[Path]]:
    """Return the images, the possible tensor files, and the files that are neither."""
    if folder.suffix.lower() in NUMPY_SUFFIXES and folder.is_file():
        return [], [folder], []
    if not folder.is_dir():
        cause = "is not a folder" if folder.exists() else "does not exist"
        raise QuantlineError(
            f"{shown(folder)} {cause}. Give the folder that holds the samples, a .npy or .npz file "
            "that stacks them, or a .txt, .csv, .tsv or .jsonl file of sentences; in a config, a "
            "relative path starts at the config's own folder."
        )
    images, others, strays = list[Path](), list[Path](), list[Path]()
    for path in sorted(files_under(folder), key=natural_key):
        (strays if is_stray(path, folder) else images if is_image(path) else others).append(path)
    return images, others, strays


def _skipped(folder: Path, files: Sequence[Path], kind: str) -> list[str]:
    count = len(files)
    return [
        f"Skipped {count} file(s) in {shown(folder)} {kind}, first {f.name}." for f in files[:1]
    ]


def _found(strays: Sequence[Path]) -> str:
    kinds = Counter(path.suffix.lower() or path.name for path in strays).most_common(1)
    return "".join(f" Its {count} {kind} file(s) cannot be read as such." for kind, count in kinds)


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
