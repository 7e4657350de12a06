"""Putting a compiled folder in place without harming what is there."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantline.backends.manifest import MANIFEST, own_manifest
from quantline.errors import QuantlineError
from quantline.files import shown, unwritable


def is_vacant(folder: Path) -> bool:
    return not os.path.lexists(folder) or (folder.is_dir() and not any(folder.iterdir()))


def replaceable_files(folder: Path, force: bool, source: Path | None) -> set[str]:
    """The files of an earlier build. Raises if the folder may not be written."""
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
    earlier, exists = replaceable_files(folder, force, source), folder.is_dir()
    # A rename cannot leave the file system, and an existing folder may be a mount point.
    aside = (folder if exists else folder.parent) / f".compiling.{secrets.token_hex(4)}.partial"
    try:
        aside.mkdir(parents=True)
        yield aside
        if exists:
            _move_in(aside, folder, earlier)
        else:
            aside.rename(folder)
    except OSError as error:
        raise unwritable(folder, error) from error
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def _move_in(aside: Path, folder: Path, earlier: set[str]) -> None:
    """File by file, so that the user's own files never move. The manifest goes last."""
    names = {path.name for path in aside.iterdir()}
    for name in sorted(names - earlier):
        if os.path.lexists(folder / name):
            raise QuantlineError(
                f"{shown(folder / name)} was not written by Quantline, and this build needs its "
                "name. Move it, or choose another folder."
            )
    for name in names - {MANIFEST}:
        (aside / name).replace(folder / name)
    for name in earlier - names:
        (folder / name).unlink(missing_ok=True)
    (aside / MANIFEST).replace(folder / MANIFEST)
