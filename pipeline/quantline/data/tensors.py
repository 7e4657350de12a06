"""Reading one input's samples from raw, .npy and .npz files."""

import math
import threading
import zipfile
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quantline.errors import QuantlineError
from quantline.files import shown, unreadable
from quantline.signature import Array, InputSpec, fits, shape_text

_NPY_MAGIC, _NPZ_MAGIC = b"\x93NUMPY", b"PK\x03\x04"
# numpy parses a header with `ast`, which in CPython 3.11 fails if two threads are inside it.
_NUMPY_LOCK = threading.Lock()
# In order of preference among types of one size.
_FLOAT_INPUT_TYPES = ("float32", "uint8", "int16", "float64")
_INTEGER_INPUT_TYPES = ("int32", "uint8", "int16", "int64")


class TensorReader:
    """A reader of tensor files. Raw ones share one type: the given one, or the one that fits."""

    def __init__(
        self,
        spec: InputSpec,
        files: Sequence[Path],
        raw_type: str | None,
        is_only_input: bool = True,
    ) -> None:
        self.spec, self._is_only_input = spec, is_only_input
        self.notes: list[str] = []
        self._raw_type = np.dtype(raw_type or spec.dtype)
        raw = [path for path in files if _form(path) == "raw"]
        if raw_type and not raw:
            self.notes.append(
                f"cal_data_type has no effect: {shown(files[0].parent)} holds no raw files."
            )
        if raw and not raw_type:
            ((size, _),) = Counter(path.stat().st_size for path in raw).most_common(1)
            self._raw_type = self._type_that_fits(size, raw[0]) or self._raw_type
            if self._raw_type not in (spec.dtype, spec.runtime_dtype):
                self.notes.append(
                    f"The raw files in {shown(raw[0].parent)} were read as {self._raw_type}, which "
                    "fits their size. Set cal_data_type to confirm or correct that."
                )

    def read(self, paths: Sequence[Path]) -> Array:
        (path,) = paths
        return self._read_raw(path) if _form(path) == "raw" else self._read_numpy(path)

    def _raw_shape(self, path: Path) -> tuple[int, ...]:
        shape = self.spec.shape
        if shape is None or None in shape[1:]:
            raise QuantlineError(
                f"{shown(path)} is raw, and the size of {self.spec.name!r} is not fixed, so it "
                "cannot be read. Set input_shape, or save the samples as .npy."
            )
        return tuple(size or 1 for size in shape)

    def _type_that_fits(self, size: int, path: Path) -> np.dtype[Any] | None:
        count = math.prod(self._raw_shape(path))
        others = _FLOAT_INPUT_TYPES if self.spec.dtype.kind == "f" else _INTEGER_INPUT_TYPES
        types = (self.spec.dtype, *map(np.dtype, others))
        return next((dtype for dtype in types if dtype.itemsize * count == size), None)

    def _read_raw(self, path: Path) -> Array:
        shape, size = self._raw_shape(path), path.stat().st_size
        needed = math.prod(shape) * self._raw_type.itemsize
        if size != needed:
            fitting = self._type_that_fits(size, path)
            remedy = (
                f"; it fits {fitting}. Write all samples in one type, and name it in cal_data_type."
                if fitting
                else f". {self._size_hint(size, shape)}Write it again, or correct input_shape."
            )
            raise QuantlineError(
                f"{shown(path)} holds {size:,} bytes; {shape_text(shape)} as {self._raw_type} "
                f"needs {needed:,}{remedy}"
            )
        return np.fromfile(path, self._raw_type).reshape(shape)

    def _size_hint(self, size: int, shape: tuple[int, ...]) -> str:
        count = math.prod(shape)
        if self.spec.runtime_type == "nv12" and 2 * size == count:
            return f"That fits NV12, but samples are {self.spec.train_type}, as in training. "
        if len(shape) > 1 and shape[0] > 1 and size in (count // shape[0], 4 * count // shape[0]):
            return f"It holds one item, but each file must hold the whole batch of {shape[0]}. "
        return ""

    def _from_archive(self, path: Path) -> Array:
        with _NUMPY_LOCK, np.load(path, allow_pickle=False) as archive:
            name, keys = self.spec.name, archive.files
            if name not in keys and not (self._is_only_input and len(keys) == 1):
                raise QuantlineError(
                    f"{shown(path)} has no array {name!r}, only: {', '.join(keys) or 'none'}. "
                    "Save each array under its input's name."
                )
            array = archive[name if name in keys else keys[0]]
        if not isinstance(array, np.ndarray):
            raise ValueError("it holds a file that is no array")
        return array

    def _read_numpy(self, path: Path) -> Array:
        try:
            if _form(path) == "npz":
                array = self._from_archive(path)
            else:
                with _NUMPY_LOCK, path.open("rb") as stream:
                    array = np.lib.format.read_array(stream, allow_pickle=False)
        except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise QuantlineError(
                f"{shown(path)} is not a readable .{_form(path)} array ({error}). "
                "Save numeric arrays with numpy.save or numpy.savez; pickled objects are refused."
            ) from error
        shape = self.spec.shape
        if shape is None or fits(array.shape, shape):
            return array
        if fits((1, *array.shape), shape):
            return array[None]
        raise QuantlineError(
            f"{shown(path)} is {shape_text(array.shape)}, but {self.spec.name!r} takes "
            f"{shape_text(shape)}. Save it in that shape and layout, or correct input_shape."
        )


def _form(path: Path) -> str:
    """Tell npy, npz or raw, by content first: `numpy.save` into an open `.bin` is common."""
    try:
        with path.open("rb") as stream:
            start = stream.read(len(_NPY_MAGIC))
    except OSError as error:
        raise unreadable(path, error, "Repair the file or remove it.") from error
    if start.startswith(_NPZ_MAGIC) and (path.suffix.lower() == ".npz" or zipfile.is_zipfile(path)):
        return "npz"
    return "npy" if start == _NPY_MAGIC or path.suffix.lower() in (".npy", ".npz") else "raw"
