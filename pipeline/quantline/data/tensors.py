"""Reading one input's samples from raw, .npy and .npz files."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quantline.data.numpy_files import NumpyFiles, form_of
from quantline.data.stacks import Cut, Sizes, batch_of, could_feed, place_of
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.signature import Array, InputSpec, fits, shape_text

# In order of preference among types of one size.
_FLOAT_INPUT_TYPES = ("float32", "uint8", "int16", "float64")
_INTEGER_INPUT_TYPES = ("int32", "uint8", "int16", "int64")
_REAL_MAGNITUDES = 1e-12, 1e12  # pixels that are misread as floats peak outside these


class TensorReader:
    """A reader of tensor files. Raw ones share one type: the given one, or the one that fits."""

    def __init__(
        self,
        spec: InputSpec,
        files: Sequence[Path],
        raw_type: str | None,
        is_only_input: bool = True,
    ) -> None:
        self.spec, self.notes = spec, list[str]()
        suits = (lambda sizes: could_feed(sizes, spec.shape)) if is_only_input else None
        self._numpy, self._raw_type = NumpyFiles(spec.name, suits), np.dtype(raw_type or spec.dtype)
        self._gathered, self._rows = 0, dict[Path, tuple[Path, Sizes]]()
        raw = [path for path in files if form_of(path) == "raw"]
        self._raw = set(raw)
        if raw_type and not raw:
            self.notes.append(
                f"cal_data_type has no effect: {shown(files[0].parent)} holds no raw files."
            )
        if raw and not raw_type:
            self._guess_type(raw)
        self.shapes = {path: self._shape_of(path) for path in files}

    @property
    def batch_size(self) -> int:
        return self._gathered or 1

    def arrange(self, cut: Cut) -> list[Path]:
        """Read the files as `cut` says from now on. Return them, with each stack as its places."""
        self._gathered, places = cut.gathered, []
        for path, leading in cut.leading.items():
            rows = list(np.ndindex(leading))
            for number, index in enumerate(rows):
                places.append(place_of(path, number) if len(rows) > 1 else path)
                self._rows[places[-1]] = path, index
        return places

    def file_of(self, place: Path) -> Path:
        return self._rows[place][0]

    def read(self, paths: Sequence[Path]) -> Array:
        arrays, shape = list(map(self._read_row, paths)), self.spec.shape
        if shape is None:
            return arrays[0]
        for path, array in zip(paths, arrays, strict=True):
            is_item = fits(array.shape, shape[1:]) and (self._gathered or fits((1,), shape[:1]))
            if not is_item and (self._gathered or not fits(array.shape, shape)):
                raise self._misfit(path, array.shape, shape_text(shape))
            if array.shape != arrays[0].shape:
                raise QuantlineError(
                    f"{shown(paths[0])} is {shape_text(arrays[0].shape)} and {shown(path)} is "
                    f"{shape_text(array.shape)}, but they share a batch of {len(paths)}. "
                    "Pad the samples to one size."
                )
        return arrays[0] if arrays[0].ndim == len(shape) else np.stack(arrays)

    def _misfit(self, path: Path, sizes: Sizes, wanted: str) -> QuantlineError:
        return QuantlineError(
            f"{shown(path)} is {shape_text(sizes)}, but {self.spec.name!r} takes {wanted}. Save it "
            "in that shape and layout, or move it away if it is no sample. If input_shape sets "
            "that size, you can change it there."
        )

    def _read_row(self, place: Path) -> Array:
        path, index = self._rows.get(place, (place, ()))
        if path in self._raw:
            shape = self._shape_of(path)
            return np.asarray(np.fromfile(path, self._raw_type).reshape(shape)[index])
        if place == path:
            return np.asarray(self._numpy.whole(path)[index])
        return self._numpy.row(path, index)

    def _shape_of(self, path: Path) -> Sizes:
        if path not in self._raw:
            return self._numpy.shape(path)
        shapes, size = self._raw_shapes(path), path.stat().st_size
        for shape in shapes:
            if math.prod(shape) * self._raw_type.itemsize == size:
                return shape
        fitting = self._types_that_fit(size, path)
        remedy = (
            f"; it fits {fitting[0]}. Write all samples in one type, and name it in cal_data_type."
            if fitting
            else f". {self._size_hint(size, shapes[-1])}"
        )
        raise QuantlineError(
            f"{shown(path)} holds {size:,} bytes; {shape_text(shapes[0])} as {self._raw_type} "
            f"needs {math.prod(shapes[0]) * self._raw_type.itemsize:,}{remedy}"
        )

    def _raw_shapes(self, path: Path) -> list[Sizes]:
        """Return the shapes that a raw file may have: a whole batch, or one of its items."""
        shape = self.spec.shape
        if shape is None or None in shape[1:]:
            raise QuantlineError(
                f"{shown(path)} is raw, and the size of {self.spec.name!r} is not fixed, so it "
                "cannot be read. Set input_shape, or save the samples as .npy."
            )
        whole = tuple(size or 1 for size in shape)
        return [whole, whole[1:]] if batch_of(self.spec) > 1 else [whole]

    def _types_that_fit(self, size: int, path: Path) -> list[np.dtype[Any]]:
        others = _FLOAT_INPUT_TYPES if self.spec.dtype.kind == "f" else _INTEGER_INPUT_TYPES
        types = (self.spec.dtype, *map(np.dtype, others))
        by_shape = (
            next((dtype for dtype in types if dtype.itemsize * math.prod(shape) == size), None)
            for shape in self._raw_shapes(path)
        )
        return [dtype for dtype in by_shape if dtype is not None]

    def _guess_type(self, raw: Sequence[Path]) -> None:
        ((size, _),) = Counter(path.stat().st_size for path in raw).most_common(1)
        path = next(path for path in raw if path.stat().st_size == size)
        if not (fitting := self._types_that_fit(size, path)):
            return
        # One item of float32 is as long as four of uint8, so there the values have to tell.
        is_item = fitting[0] != self.spec.dtype and _looks_real(path, fitting[-1])
        self._raw_type = fitting[-1 if is_item else 0]
        is_usual = self._raw_type in (self.spec.dtype, self.spec.runtime_dtype)
        if not is_usual or (len(fitting) > 1 and fitting[0] != self.spec.dtype):
            self.notes.append(
                f"The raw files in {shown(path.parent)} were read as {self._raw_type}, which "
                "fits their size. Set cal_data_type to confirm or correct that."
            )

    def _size_hint(self, size: int, shape: Sizes) -> str:
        count = math.prod(shape)
        items, rest = divmod(size, count * self._raw_type.itemsize or 1)
        if items > 1 and not rest:
            return (
                f"That fits {items} samples, but a raw file holds one. Write a file for each, or "
                "save them all with numpy.save."
            )
        remedy = "Write it again in that size, or move it away if it is no sample."
        if self.spec.runtime_type == "nv12" and 2 * size == count:
            return (
                f"That fits NV12, but samples are {self.spec.train_type}, as in training. {remedy}"
            )
        return remedy


def _looks_real(path: Path, dtype: np.dtype[Any]) -> bool:
    """Tell whether a raw file's values make sense in a type."""
    with np.errstate(invalid="ignore"):
        peak = np.abs(np.fromfile(path, dtype).astype(np.float64)).max(initial=0)
    least, most = _REAL_MAGNITUDES if dtype.kind == "f" else (0, 2 ** (5 * dtype.itemsize))
    return bool(least <= peak <= most)
