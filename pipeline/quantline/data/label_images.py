"""Each pixel's true class, from a folder of label images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from quantline.data.geometry import placement
from quantline.data.images import ImageReader
from quantline.data.listing import is_image
from quantline.data.samples import Item
from quantline.data.strays import files_under
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.signature import Array

_REMEDY = (
    "Give a folder with a gray or palette PNG for each sample, under the same stem, "
    "whose pixels are class indices."
)
_UNLABELLED = 255  # as in Pascal VOC and Cityscapes


class LabelImages:
    """`images` says how the items were resized and cropped, if they are images."""

    def __init__(self, folder: Path, items: Sequence[Item], images: ImageReader | None) -> None:
        files = [
            path
            for path in sorted(files_under(folder) if folder.is_dir() else ())
            if is_image(path)
        ]
        by_stem = {_stem(Path(path.name)): path for path in files}
        by_path = {_stem(path.relative_to(folder)): path for path in files}
        if len(by_stem) < len(by_path):  # then only the subfolder tells them apart
            by_stem = {}
        found = {
            item.name: by_path.get(_stem(Path(item.name)))
            or by_stem.get(_stem(Path(item.path.name)))
            for item in items
        }
        self._files, self._images = {name: path for name, path in found.items() if path}, images
        if not self._files:
            raise QuantlineError(f"{shown(folder)} has no mask for any sample. {_REMEDY}")
        missing = [name for name in found if name not in self._files]
        self.notes = [
            f"{len(missing)} of {len(items)} files have no mask in {shown(folder)} and are left "
            f"out, first {name}."
            for name in missing[:1]
        ]

    def read(self, item: Item, shape: Sequence[int], classes: int) -> Array | None:
        """Return the class under each pixel of an output, or −1 where that is not known."""
        if (path := self._files.get(item.name)) is None:
            return None
        labels = _indices(path, classes)
        places = [(np.arange(side) + 0.5) / side for side in shape]  # as shares of the input
        if self._images:
            where = placement(self._images, item.path)
            places = [
                (places[0] * where.input_height - where.offset[1]) / where.scale[1] / where.height,
                (places[1] * where.input_width - where.offset[0]) / where.scale[0] / where.width,
            ]
        padded = np.pad(labels, 1, constant_values=-1)
        rows, columns = (
            np.clip(np.floor(shares * side), -1, side).astype(int) + 1
            for shares, side in zip(places, labels.shape, strict=True)
        )
        return np.asarray(padded[np.ix_(rows, columns)])


def _stem(path: Path) -> str:
    return path.with_suffix("").as_posix().casefold()


def _indices(path: Path, classes: int) -> Array:
    """Read the classes. For a model with one class, any bright pixel belongs to it."""
    from PIL import Image

    try:
        with Image.open(path) as image:
            pixels = np.asarray(image).astype(np.int32)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise QuantlineError(f"Cannot read {shown(path)}: {error}. {_REMEDY}") from error
    if pixels.ndim == 3:
        if np.ptp(pixels[..., : 3 if pixels.shape[2] > 2 else 1], axis=2).any():
            raise QuantlineError(f"{shown(path)} holds colours. {_REMEDY}")
        pixels = pixels[..., 0]
    if classes == 1:
        return np.asarray(pixels > pixels.max() / 2, np.int32)
    labels = np.where((pixels == _UNLABELLED) & (classes <= _UNLABELLED), -1, pixels)
    if labels.max() >= classes:
        raise QuantlineError(
            f"{shown(path)} holds the class {labels.max()}, but the model has classes 0 to "
            f"{classes - 1}. Number them as the model does, with 255 for unlabelled pixels."
        )
    return labels
