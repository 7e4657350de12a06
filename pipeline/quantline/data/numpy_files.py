"""One input's array in a .npy or .npz file, read whole or a row at a time."""

import math
import shutil
import tempfile
import threading
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from quantline.errors import QuantlineError
from quantline.files import shown, unreadable
from quantline.signature import Array

_NPY_MAGIC, _NPZ_MAGIC = b"\x93NUMPY", b"PK\x03\x04"
# numpy parses a header with `ast`, which in CPython 3.11 fails if two threads are inside it.
_NUMPY_LOCK = threading.Lock()
_FAULTS = (ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class _Header:
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    size: int  # of the header itself


class NumpyFiles:
    """`name` is the input's. `suits`, if given, picks a .npz file's array under another name."""

    def __init__(self, name: str, suits: Callable[[tuple[int, ...]], bool] | None) -> None:
        self._name, self._suits = name, suits
        # A zip cannot be entered in the middle, so stacks are unpacked into one nameless file.
        self._unpacked: IO[bytes] | None = None
        self._stacks: dict[Path, tuple[Path | IO[bytes], int, _Header]] = {}

    def shape(self, path: Path) -> tuple[int, ...]:
        with self._opened(path) as (stream, size):
            header = _header(stream)
            if header.dtype.hasobject:
                raise ValueError("it holds Python objects")
            if header.size + math.prod(header.shape) * header.dtype.itemsize > size:
                raise ValueError("it is cut short")
        return header.shape

    def whole(self, path: Path) -> Array:
        with self._opened(path) as (stream, _):
            return np.asarray(np.lib.format.read_array(stream, allow_pickle=False))

    def row(self, path: Path, index: tuple[int, ...]) -> Array:
        if path not in self._stacks:
            self._locate(path)
        source, start, header = self._stacks[path]
        offset, order = start + header.size, "F" if header.is_fortran else "C"
        with _NUMPY_LOCK:  # mapping a file moves its position
            stack = np.memmap(source, header.dtype, "r", offset, header.shape, order)  # type: ignore[call-overload]
        return np.array(stack[index], order="C")

    def _locate(self, path: Path) -> None:
        with self._opened(path) as (stream, _):
            if path in self._stacks:  # another thread came first
                return
            header = _header(stream)
            if form_of(path) == "npy":
                self._stacks[path] = path, 0, header
                return
            if self._unpacked is None:
                self._unpacked = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as self)
                weakref.finalize(self, self._unpacked.close)
            start = self._unpacked.seek(0, 2)
            stream.seek(0)
            shutil.copyfileobj(stream, self._unpacked)
            self._unpacked.flush()
            self._stacks[path] = self._unpacked, start, header

    @contextmanager
    def _opened(self, path: Path) -> Iterator[tuple[IO[bytes], int]]:
        """Yield the array's stream in the .npy format, and the stream's length."""
        form = form_of(path)
        try:
            with _NUMPY_LOCK, path.open("rb") as file:
                if form == "npy":
                    yield file, path.stat().st_size
                    return
                with zipfile.ZipFile(file) as archive:
                    member = self._member(path, archive)
                    with archive.open(member) as stream:
                        yield stream, member.file_size
        except _FAULTS as error:
            raise QuantlineError(
                f"{shown(path)} is not a readable .{form} array ({error}). "
                "Save numeric arrays with numpy.save or numpy.savez; pickled objects are refused."
            ) from error

    def _member(self, path: Path, archive: zipfile.ZipFile) -> zipfile.ZipInfo:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        if self._name in members:
            return members[self._name]
        suited = list(members.values()) if self._suits else []
        if self._suits and len(suited) > 1:  # as beside the samples' labels
            arrays = (member for member in suited if member.filename.endswith(".npy"))
            suited = [member for member in arrays if self._suits(_shape_in(archive, member))]
        if len(suited) != 1:
            listed = ", ".join([*members][:5] + ["…"] * (len(members) > 5)) or "none"
            raise QuantlineError(
                f"{shown(path)} has no array {self._name!r}, only: {listed}. Save each array under "
                "its input's name, and join several samples with numpy.stack."
            )
        return suited[0]


def _shape_in(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[int, ...]:
    with archive.open(member) as stream:
        return _header(stream).shape


def _header(stream: IO[bytes]) -> _Header:
    formats = np.lib.format
    is_first = formats.read_magic(stream) == (1, 0)
    read = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
    return _Header(*read(stream), stream.tell())


def form_of(path: Path) -> str:
    """Tell npy, npz or raw, by content first: `numpy.save` into an open `.bin` is common."""
    try:
        with path.open("rb") as stream:
            start = stream.read(len(_NPY_MAGIC))
    except OSError as error:
        raise unreadable(path, error, "Repair the file or remove it.") from error
    if start.startswith(_NPZ_MAGIC) and (path.suffix.lower() == ".npz" or zipfile.is_zipfile(path)):
        return "npz"
    return "npy" if start == _NPY_MAGIC or path.suffix.lower() in (".npy", ".npz") else "raw"
