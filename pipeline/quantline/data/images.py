"""From image files to samples: the transformer chain, and batching."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantline.data.decoding import read_image, read_rgb
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.signature import Array, InputSpec, fits, shape_text
from quantline_transformers import ResizeTransformer, Transformer, bt601


@dataclass(frozen=True)
class ImageReader:
    """A reader that makes one input's samples from images."""

    spec: InputSpec
    read_mode: str
    chain: Sequence[Transformer]

    @property
    def batch_size(self) -> int:
        return (self.spec.shape[0] if self.spec.shape and len(self.spec.shape) == 4 else 1) or 1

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
                array = transformed(transformer, array)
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


def transformed(transformer: Transformer, image: Array) -> Array:
    results = [np.asarray(result) for result in transformer([image])]
    if len(results) != 1 or results[0].dtype.kind not in "biuf" or not results[0].ndim:
        raise ValueError("it did not give one numeric array; return one from run_transform.")
    return results[0]
