"""Image files of any form, as upright 8-bit pixels."""

import threading
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.signature import Array

MAX_PIXELS = 200_000_000
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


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
        is_tiff = stream.read(4) in _TIFF_MAGIC
        try:
            image: Image.Image = Image.open(stream)
        except UnidentifiedImageError:
            if not is_tiff:
                raise
            return _deep_tiff(path)
        if is_tiff and image.mode.startswith("RGB") and _has_deep_planes(image.getexif()):
            return _deep_tiff(path)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow would clip deep gray, not scale it
        image = Image.fromarray(_eight_bit(np.asarray(image)))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _has_deep_planes(tags: Mapping[int, Any]) -> bool:
    from PIL.ExifTags import Base

    return bool(tags.get(Base.PlanarConfiguration) == 2 and np.max(tags[Base.BitsPerSample]) > 8)


def _deep_tiff(path: Path) -> Array:
    """Read the TIFFs that Pillow refuses or misreads: float colour, float64, 16-bit planes."""
    import tifffile
    from PIL import ExifTags, Image, ImageOps

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        if page.imagelength * page.imagewidth > MAX_PIXELS:
            raise Image.DecompressionBombError
        is_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB and page.samplesperpixel in (3, 4)
        is_gray = page.photometric == tifffile.PHOTOMETRIC.MINISBLACK and page.samplesperpixel == 1
        if not (is_rgb or is_gray) or page.imagedepth > 1:
            raise ValueError("a TIFF that is neither gray nor RGB")
        values = page.asarray()
        if is_rgb:
            values = np.moveaxis(values, page.axes.index("S"), 2)[:, :, :3]
        image = Image.fromarray(_eight_bit(values))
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


def read_image(path: Path, read_mode: str) -> Array:
    """Read an image as `skimage` does (RGB float32 in 0–1), or as `opencv` (BGR uint8)."""
    pixels = read_rgb(path)
    if read_mode == "opencv":
        return pixels[:, :, ::-1].copy()
    return np.asarray(np.divide(pixels, 255, dtype=np.float32))
