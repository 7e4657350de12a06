"""From image files to samples: decoding, the transformer chain, and batching."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.signature import Array, InputSpec, fits, shape_text
from quantline_transformers import ResizeTransformer, Transformer

MAX_PIXELS = 200_000_000


def read_rgb(path: Path) -> Array:
    """The image as upright 8-bit RGB in HWC, whatever its mode."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError("over 200 megapixels")
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I"):  # Pillow would clip 16-bit gray, not scale it
                gray = np.clip(np.rint(np.asarray(upright) / 257), 0, 255).astype(np.uint8)
                upright = Image.fromarray(gray)
            with warnings.catch_warnings(action="ignore"):  # a palette's transparency is dropped
                return np.asarray(upright.convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = "unknown format" if isinstance(error, UnidentifiedImageError) else error
        raise QuantlineError(
            f"{shown(path)} is not a readable image ({cause}). Replace it or remove it."
        ) from error


def read_image(path: Path, read_mode: str) -> Array:
    """`skimage`: RGB float32 in 0–1. `opencv`: BGR uint8."""
    pixels = read_rgb(path)
    if read_mode == "opencv":
        return pixels[:, :, ::-1].copy()
    return pixels.astype(np.float32) / np.float32(255)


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
                (array,) = transformer([array])
            except ValueError as error:
                name = type(transformer).__name__
                raise QuantlineError(f"{shown(path)}: {name}: {error}") from error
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
            pixels = pixels @ np.array([[0.299], [0.587], [0.114]], np.float32)  # BT.601 luma
        return pixels.transpose(2, 0, 1) if spec.train_layout == "NCHW" else pixels
