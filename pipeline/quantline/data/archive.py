"""Data sets that come as a zip file."""

import shutil
import zipfile
import zlib
from contextlib import ExitStack
from pathlib import Path, PureWindowsPath

from quantline.data.scratch import remove_abandoned, scratch_folder
from quantline.errors import QuantlineError
from quantline.files import shown


class Archives:
    """Zip files, each unpacked once into a folder that lasts until the `with` block ends."""

    def __init__(self) -> None:
        self._unpacked: dict[Path, Path] = {}
        self._folders = ExitStack()

    def folder(self, path: Path) -> Path:
        """Return where a zip, or a path such as `data.zip/input`, is unpacked; else `path`."""
        for archive in (path, *path.parents):
            if archive.suffix.lower() == ".zip" and archive.is_file():
                if archive not in self._unpacked:
                    _unpack(archive, folder := self._folders.enter_context(scratch_folder()))
                    self._unpacked[archive] = folder
                return self._unpacked[archive] / path.relative_to(archive)
        return path

    def as_named(self, text: str) -> str:
        """Put each zip's own path in place of its temporary folder in a message."""
        for archive, folder in self._unpacked.items():
            for spelling in (str(folder), shown(folder)):
                text = text.replace(spelling, shown(archive))
        return text

    def __enter__(self) -> "Archives":
        remove_abandoned()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._folders.close()
        if isinstance(error, QuantlineError):
            error.args = (self.as_named(str(error)),)


def _unpack(archive: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(archive) as opened:
            members = [member for member in opened.infolist() if not member.is_dir()]
            targets = [folder / _inner_path(member.filename, archive) for member in members]
            size, free = sum(m.file_size for m in members), shutil.disk_usage(folder).free
            if size > free // 2:
                raise QuantlineError(
                    f"{shown(archive)} unpacks to {size / 1e9:.1f} GB, over half of the free "
                    "temporary space. Unpack 20 to 100 of its samples, and give their folder."
                )
            for member, target in zip(members, targets, strict=True):
                target.parent.mkdir(parents=True, exist_ok=True)
                with opened.open(member) as source, target.open("wb") as copy:
                    shutil.copyfileobj(source, copy)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise QuantlineError(
            f"Cannot unpack {shown(archive)}: {error}. Unpack it yourself, and give the folder."
        ) from error


def _inner_path(name: str, archive: Path) -> Path:
    path = PureWindowsPath(name)  # reads both kinds of slash, and drives
    if path.anchor or ".." in path.parts:
        raise QuantlineError(
            f"{shown(archive)} has an entry, {name!r}, that leads out of its folder, so it is "
            "refused. Zip the samples again, from inside their folder."
        )
    return Path(*path.parts)
