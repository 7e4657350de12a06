"""Image files of any form, as upright 8-bit pixels."""

import threading
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.signature import Array

MAX_PIXELS = 200_000_000
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _BLACK_IS_ZERO = 0, 1  # as TIFF numbers them
_PNG_MAGIC, _PNG_DEPTH_AT = b"\x89PNG", 24
_SHALLOW_PEAK = 64  # what the brightest value of 14 bits in 16 becomes in 8


class _PillowSettings:
    """Our pixel limit, and no warnings. Both are global, so the last reader out restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readers = 0
        self._restore = ExitStack()

    def __enter__(self) -> None:
        from PIL import Image

        with self._lock:
            if not self._readers:
                self._restore.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", module=r"PIL\.")
                self._restore.callback(setattr, Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
                Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow refuses twice this, by the header
            self._readers += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._readers -= 1
            if not self._readers:
                self._restore.close()


_PILLOW_SETTINGS = _PillowSettings()


def read_rgb(path: Path) -> Array:
    """Read an image of any mode as upright 8-bit RGB in HWC."""
    from PIL import Image, UnidentifiedImageError

    try:
        with _PILLOW_SETTINGS:
            return _decoded(path)
    except Image.DecompressionBombError as error:
        raise QuantlineError(
            f"{shown(path)} is over {MAX_PIXELS // 10**6} megapixels. Shrink it or remove it."
        ) from error
    except Exception as error:  # decoders raise many unrelated types on damaged files
        cause = "unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise QuantlineError(
            f"{shown(path)} is not a readable image ({cause}). Replace it or remove it."
        ) from error


def _decoded(path: Path) -> Array:
    from PIL import Image, ImageOps, UnidentifiedImageError

    # From a stream, since Pillow's memory-mapped path garbles a rotated, uncompressed TIFF.
    with path.open("rb") as stream:
        is_tiff = (magic := stream.read(4)) in _TIFF_MAGIC
        try:
            image: Image.Image = Image.open(stream)
        except UnidentifiedImageError:
            if not is_tiff:
                raise
            return _deep_tiff(path)
        if is_tiff and _is_misread(image.getexif(), image.mode, magic.startswith(b"MM")):
            return _deep_tiff(path)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow would clip deep gray, not scale it
        image = Image.fromarray(_eight_bit(np.asarray(image)))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _is_misread(tags: Mapping[int, Any], mode: str, is_big_endian: bool) -> bool:
    """Tell the deep TIFFs whose planes Pillow mixes up, fails to invert, or swaps twice."""
    from PIL.ExifTags import Base

    if np.max(tags.get(Base.BitsPerSample, 1)) <= 8:
        return False
    if mode.startswith("RGB"):
        return bool(tags.get(Base.PlanarConfiguration) == 2)
    is_swapped = is_big_endian and mode in ("F", "I") and tags.get(Base.Compression, 1) != 1
    return bool(is_swapped or tags.get(Base.PhotometricInterpretation) == _WHITE_IS_ZERO)


def _deep_tiff(path: Path) -> Array:
    """Read the TIFFs that Pillow refuses or misreads, such as float colour and float64."""
    import tifffile
    from PIL import ExifTags, Image, ImageOps

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        if page.imagelength * page.imagewidth > MAX_PIXELS:
            raise Image.DecompressionBombError
        is_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB and page.samplesperpixel in (3, 4)
        is_gray = page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO) and page.samplesperpixel == 1
        if not (is_rgb or is_gray) or page.imagedepth > 1:
            raise ValueError("a TIFF that is neither gray nor RGB")
        values = page.asarray()
        if is_rgb:
            values = np.moveaxis(values, page.axes.index("S"), 2)[:, :, :3]
        pixels = _eight_bit(values)
        image = Image.fromarray(255 - pixels if page.photometric == _WHITE_IS_ZERO else pixels)
        image.getexif()[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
    return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))


def _eight_bit(values: Array) -> Array:
    """Scale to uint8 from 16-bit integers, or floats in 0–1 or 0–255 give or take ringing."""
    low, high = float(values.min()), float(values.max())
    white = 65535 if values.dtype.kind != "f" else 1 if high < 8 else 255
    slack = 0.25 * white if values.dtype.kind == "f" else 0
    if not (low >= -slack and high <= white + slack):
        raise ValueError(
            f"its values span {low:.4g} to {high:.4g}; floats must be 0–1 or 0–255, "
            "and integers 0–65535"
        )
    return np.asarray(np.clip(np.rint(values * np.float32(255 / white)), 0, 255), np.uint8)


def depth_notes(paths: Sequence[Path]) -> list[str]:
    """Warn if the 16-bit images among these leave the upper bits unused, as sensors' data does."""
    peak, deep = 0, list[Path]()
    for path in paths:
        with suppress(Exception):  # a damaged file is reported when it is read
            if _has_16_bits(path) and peak <= _SHALLOW_PEAK:
                peak = max(peak, int(read_rgb(path).max()))
                deep.append(path)
    return [
        f"{shown(path)} and others like it are 16-bit images that reach only {peak / 255:.0%} of "
        "white, so they are read very dark. If they hold 10, 12 or 14 bits, multiply them by 64, "
        "16 or 4 and save them again."
        for path in deep[: peak <= _SHALLOW_PEAK]
    ]


def _has_16_bits(path: Path) -> bool:
    with path.open("rb") as stream:
        start = stream.read(_PNG_DEPTH_AT + 1)
    if not start.startswith(_TIFF_MAGIC):
        return start.startswith(_PNG_MAGIC) and start[_PNG_DEPTH_AT] == 16
    import tifffile

    with tifffile.TiffFile(path) as file:
        dtype = file.pages.first.dtype
    return dtype is not None and dtype.kind in "iu" and dtype.itemsize > 1


def read_image(path: Path, read_mode: str) -> Array:
    """Read an image as `skimage` does (RGB float32 in 0–1), or as `opencv` (BGR uint8)."""
    pixels = read_rgb(path)
    if read_mode == "opencv":
        return pixels[:, :, ::-1].copy()
    return np.asarray(np.divide(pixels, 255, dtype=np.float32))
