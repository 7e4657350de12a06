"""Puts a compiled folder in place without harming what is there."""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from quantline.errors import QuantlineError
from quantline.files import file_digest, shown, unwritable
from quantline.runtime.compilers.manifest import MANIFEST, own_manifest

_ASIDE = re.compile(r"\.compiling\.[0-9a-f]+\.partial")
_LOCK = "lock"


def is_vacant(folder: Path) -> bool:
    return not os.path.lexists(folder) or (
        folder.is_dir() and all(map(_is_aside, folder.iterdir()))
    )


def replaceable_files(folder: Path, force: bool, source: Path | None) -> set[str]:
    """Name the files of an earlier build, or raise if the folder may not be written."""
    try:
        if is_vacant(folder):
            return set()
    except OSError as error:
        raise unwritable(folder, error) from error
    manifest = own_manifest(folder)
    if manifest is None:
        raise QuantlineError(
            f"{shown(folder)} exists and is not a folder that Quantline compiled, so it is never "
            "replaced. Choose another folder."
        )
    names = {MANIFEST, *manifest.files}
    if source and source.resolve() in {(folder / name).resolve() for name in names}:
        raise QuantlineError(f"An output would replace {shown(source)}. Choose another folder.")
    if not force:
        raise QuantlineError(
            f"{shown(folder)} already holds a compiled model, which is kept. Choose another "
            "folder, or replace it with --force (in Python, force_overwrite=True)."
        )
    return names


@contextmanager
def staging(folder: Path, force: bool, source: Path | None) -> Iterator[Path]:
    """Yield an empty folder, whose files reach `folder` only if the block succeeds."""
    replaceable_files(folder, force, source)
    for place in (folder, folder.parent):
        _remove_abandoned(place)
    # A rename cannot leave the file system, and an existing folder may be a mount point.
    place = folder if folder.is_dir() else folder.parent
    aside = place / f".compiling.{secrets.token_hex(4)}.partial"
    try:
        aside.mkdir(parents=True)
        with FileLock(aside / _LOCK):
            build = aside / "build"
            build.mkdir()
            yield build
            if folder.is_dir():  # another build may have ended meanwhile, so it is judged anew
                _move_in(build, folder, replaceable_files(folder, force, source))
            else:
                build.rename(folder)
    except OSError as error:
        raise unwritable(folder, error) from error
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def digests(folder: Path) -> dict[str, str]:
    return {name: file_digest(folder / name) for name in _file_names(folder)}


def _file_names(folder: Path) -> list[str]:
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


def _is_aside(path: Path) -> bool:
    return bool(_ASIDE.fullmatch(path.name)) and path.is_dir() and not path.is_symlink()


def _remove_abandoned(place: Path) -> None:
    """Delete what killed builds left. The system frees a build's lock when it dies."""
    for aside in filter(_is_aside, place.glob(".compiling.*")):
        with suppress(OSError, Timeout):
            # One that holds nothing yet may be about to take its lock.
            if any(path.name != _LOCK for path in aside.iterdir()):
                with FileLock(aside / _LOCK, timeout=0):
                    pass
                shutil.rmtree(aside)


def _move_in(aside: Path, folder: Path, earlier: set[str]) -> None:
    """Move a build in file by file, the manifest last. The user's own files never move."""
    names = set(_file_names(aside))
    subfolders = {name.partition("/")[0] for name in names | earlier if "/" in name}
    # Ours are real folders, so nothing is written or deleted through a link.
    ours = {
        name for name in subfolders if (folder / name).is_dir() and not (folder / name).is_symlink()
    }
    for name in sorted((names - earlier) | (subfolders - ours)):
        if os.path.lexists(folder / name):
            raise QuantlineError(
                f"{shown(folder / name)} was not written by Quantline, and this build needs its "
                "name. Move it, or choose another folder."
            )
    for name in names - {MANIFEST}:
        (folder / name).parent.mkdir(exist_ok=True)
        (aside / name).replace(folder / name)
    for name in earlier - names:
        (folder / name).unlink(missing_ok=True)
    for name in ours:
        with suppress(OSError):  # only if it is empty now
            (folder / name).rmdir()
    (aside / MANIFEST).replace(folder / MANIFEST)
