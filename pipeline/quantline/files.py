"""Atomic writes, content hashes, and paths in messages."""

import errno
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from quantline.errors import QuantlineError

TFLITE_IDENTIFIER = b"TFL3"
STAGES_FOLDER = ".stages"  # in each working folder
# What follows the prefix in the names that `workflow/files.py` gives.
_OUTPUT_ENDINGS = (
    r"\.log|_(plan|evaluation)\.json|_statistics\.npz|_calibration_data|_compiled"
    r"|_report\.(json|html)|_tradeoff(\.json|\.html)?"
    r"|_((original|optimized)_float_model|quantized_model|(in|out)put_steps)\.onnx(\.data)?"
)
RECORDS_ENDING = "_records"
_REMEMBERED_BYTES = 2**25  # writing this much takes longer than one tick of any file clock
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_REMEDIES = {
    errno.ENAMETOOLONG: "Choose a shorter name.",
    errno.ENOTDIR: "A file is where a folder should be. Choose another path, or move that file.",
    errno.EEXIST: "A file is where a folder should be. Choose another path, or move that file.",
    errno.EISDIR: "A folder is where a file should be. Choose another path, or move that folder.",
}


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the name `path` only if the block succeeds."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise unwritable(path, error) from error


@contextmanager
def staging(path: Path) -> Iterator[Path]:
    """Yield a temporary folder beside `path`, from which finished files can be renamed."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        prefix, suffix = f".{path.name}.", f".{os.getpid()}.partial"
        with tempfile.TemporaryDirectory(suffix, prefix, path.parent) as name:
            yield Path(name)
    except OSError as error:
        raise unwritable(path, error) from error


def remove_leftovers(path: Path) -> None:
    """Delete a killed run's partial copies of `path`. Only its lock's holder may call this."""
    pattern = re.compile(rf"\.{re.escape(path.name)}\.(\w+\.)?\d+\.partial")
    for item in path.parent.glob(".*.partial"):
        if pattern.fullmatch(item.name):
            shutil.rmtree(item) if item.is_dir() else item.unlink()


def without_outputs(folder: Path, paths: Iterable[Path]) -> list[Path]:
    """Leave out our own outputs from a folder's entries, if it is a working folder too."""
    records = (folder / STAGES_FOLDER).glob(f"*{RECORDS_ENDING}")
    prefixes = "|".join(re.escape(path.name.removesuffix(RECORDS_ENDING)) for path in records)
    if not prefixes:
        return list(paths)
    ours = re.compile(f"({prefixes})({_OUTPUT_ENDINGS})")
    built = folder / "compiled" if (folder / "compiled" / "manifest.json").is_file() else None
    return [path for path in paths if path != built and not ours.fullmatch(path.name)]


def lock_for(path: Path) -> Path:
    """Return a lock file in the temporary folder, as the user's should hold no file of ours."""
    return Path(tempfile.gettempdir(), f"quantline-{digest(path.resolve())[:16]}.lock")


def unreadable(path: Path, error: OSError, remedy: str) -> QuantlineError:
    return QuantlineError(f"Cannot read {shown(path)}: {error.strerror}. {remedy}")


def unwritable(path: Path, error: OSError) -> QuantlineError:
    usual = "Choose a folder that you may write to and that has free space."
    remedy = _REMEDIES.get(error.errno or 0, usual)
    return QuantlineError(f"Cannot write {path}: {error.strerror or error}. {remedy}")


@contextmanager
def naming_paths() -> Iterator[None]:
    """Tell the operating system's refusal of a path as bad input. It also decorates a function."""
    try:
        yield
    except OSError as error:
        name = error.filename2 or error.filename
        is_named = isinstance(name, str | bytes | os.PathLike)
        if error.errno in _NO_SPACE:  # a write names no file, and those to outputs are told apart
            path = Path(os.fsdecode(name) if is_named else tempfile.gettempdir())
            raise unwritable(path, error) from error
        if not is_named:
            raise
        usual = "Check the path, and the permissions of the file and its folder."
        remedy, path = _REMEDIES.get(error.errno or 0, usual), Path(os.fsdecode(name))
        raise QuantlineError(f"Cannot use {shown(path)}: {error.strerror}. {remedy}") from error
    except RuntimeError as error:  # as which `Path.resolve` raises a loop of links
        if getattr(error.__context__, "errno", None) != errno.ELOOP:
            raise
        raise QuantlineError(f"{error}. Repair the link, or choose another path.") from error


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


def file_digest(path: Path) -> str:
    try:
        state = path.stat()
        if state.st_size < _REMEMBERED_BYTES:
            return _hashed(path)
        return _remembered(path, state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns)
    except OSError as error:
        raise QuantlineError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from error


def _hashed(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@lru_cache(maxsize=32)
def _remembered(path: Path, *state: int) -> str:
    return _hashed(path)


def digest(*parts: object) -> str:
    """Hash JSON-like values; anything else counts by its `str`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def shown(path: Path) -> str:
    """Format a path as a user would type it: relative, if it lies under the current folder."""
    return printable(str(path.relative_to(cwd) if path.is_relative_to(cwd := Path.cwd()) else path))


def printable(name: str) -> str:
    """Spell out the bytes of a file's name that are not UTF-8, which no JSON file could hold."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def is_tflite(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(8)[4:] == TFLITE_IDENTIFIER or path.suffix.lower() == ".tflite"
    except OSError:
        return False
