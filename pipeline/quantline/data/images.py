"""From image files to samples: decoding, the transformer chain, and batching."""

import threading
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.signature import Array, InputSpec, fits, shape_text
from quantline_transformers import ResizeTransformer, Transformer, bt601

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
    """The image as upright 8-bit RGB in HWC, whatever its mode."""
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
    """The TIFF forms that Pillow refuses or misreads: float colour, float64, 16-bit planes."""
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
    """Integers are taken as 16-bit. Floats are 0–1 or 0–255, give or take some ringing."""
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
    """`skimage`: RGB float32 in 0–1. `opencv`: BGR uint8."""
    pixels = read_rgb(path)
    if read_mode == "opencv":
        return pixels[:, :, ::-1].copy()
    return np.asarray(np.divide(pixels, 255, dtype=np.float32))


@dataclass(frozen=True)
class ImageReader:
    """Makes one input's samples from images."""

    spec: InputSpec
    read_mode: str
    chain: Sequence[Transformer]

    def batches(self, images: Sequence[Path]) -> list[tuple[Path, ...]]:
        """The images of each sample. The last batch is filled up from the first images."""
        size = (self.spec.shape[0] if self.spec.shape and len(self.spec.shape) == 4 else 1) or 1
        return [
            tuple(images[(start + offset) % len(images)] for offset in range(size))
            for start in range(0, len(images), size)
        ]

    def read(self, paths: Sequence[Path]) -> Array:
        arrays = [self._transformed(p) if self.chain else self._stretched(p) for p in paths]
        shape = self.spec.shape
        unbatched = shape is not None and len(shape) == 3
        for path, array in zip(paths, arrays, strict=True):
            expected = shape if unbatched or shape is None else shape[1:]
            if not fits(array.shape, expected or arrays[0].shape) or array.shape != arrays[0].shape:
                raise QuantlineError(
                    f"{shown(path)} comes out of preprocessing as {shape_text(array.shape)}, but "
                    f"{self.spec.name!r} takes {shape_text(expected or arrays[0].shape)} an image. "
                    "Resize or crop to that size in transformers, and add HWC2CHW for NCHW."
                )
        return arrays[0] if unbatched else np.stack(arrays)

    def _transformed(self, path: Path) -> Array:
        array = read_image(path, self.read_mode)
        for transformer in self.chain:
            try:
                array = _apply(transformer, array)
            except (Exception, SystemExit) as error:  # it may be the user's own code
                kind = "" if type(error) is ValueError else f"{type(error).__name__}: "
                name = type(transformer).__name__
                raise QuantlineError(f"{shown(path)}: {name}: {kind}{error}") from error
        return array

    def _stretched(self, path: Path) -> Array:
        spec = self.spec
        if not spec.is_image or spec.shape is None:
            raise QuantlineError(
                f"{spec.name!r} is a featuremap, so images cannot be stretched to fit it. "
                "Set its input_type_train, or list transformers."
            )
        pixels = read_rgb(path)
        height, width = spec.shape[2:] if spec.train_layout == "NCHW" else spec.shape[1:3]
        size = (height or pixels.shape[0], width or pixels.shape[1])
        method = "area" if size[0] * size[1] < pixels.shape[0] * pixels.shape[1] else "linear"
        pixels = ResizeTransformer(size, "opencv", interpolation=method).run_transform(pixels)
        if spec.train_type == "bgr":
            pixels = pixels[:, :, ::-1]
        elif spec.train_type == "gray":
            pixels = pixels @ bt601.LUMA[:, None].astype(np.float32)
        elif spec.train_type == "yuv444":
            matrix, offset = bt601.rgb_to_yuv(video_range=False)
            pixels = (pixels @ matrix.T + offset).astype(np.float32)
        return pixels.transpose(2, 0, 1) if spec.train_layout == "NCHW" else pixels


def _apply(transformer: Transformer, image: Array) -> Array:
    results = [np.asarray(result) for result in transformer([image])]
    if len(results) != 1 or results[0].dtype.kind not in "biuf" or not results[0].ndim:
        raise ValueError("it did not give one numeric array; return one from run_transform.")
    return results[0]
