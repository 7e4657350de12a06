"""Reading a file to compare, and finding the picture in an array."""

from pathlib import Path

import numpy as np

from quantline.data.decoding import read_rgb
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.metrics.similarity.measures import UndefinedError
from quantline.signature import Array


def read_values(path: Path) -> Array:
    """Read an image as 8-bit RGB in HWC, or an array as it was saved."""
    if path.suffix.lower() != ".npy":
        return read_rgb(path)
    try:
        # Mapped first, so that a damaged header cannot ask for more than the file holds.
        values = np.array(np.lib.format.open_memmap(path, mode="r"))
    except Exception as error:  # the header's parser raises many unrelated types
        raise QuantlineError(
            f"{shown(path)} is not a readable array ({error}). Save it again with numpy.save."
        ) from error
    if values.dtype.kind not in "biuf" or not values.size:
        raise QuantlineError(f"{shown(path)} holds no real numbers. Replace it or remove it.")
    if not np.isfinite(values).all():
        raise QuantlineError(f"{shown(path)} holds NaN or infinity. Check the model that made it.")
    return values


def span_of(baseline: Array) -> float:
    """Return the range of values that PSNR and SSIM measure against."""
    if baseline.dtype.name in ("uint8", "int8"):
        return 255.0
    low, high = float(baseline.min()), float(baseline.max())
    return (high - low) or abs(high) or 1.0


def as_planes(values: Array) -> Array:
    """Move height and width last. A last axis of up to 4 is taken for channels."""
    return np.moveaxis(values, -1, -3) if values.ndim >= 3 and values.shape[-1] <= 4 else values


def as_frame(values: Array) -> Array:
    """Return 8-bit RGB in HWC. Other types have no known black and white."""
    planes = as_planes(values)
    if values.dtype != np.uint8 or planes.ndim < 2:
        raise UndefinedError("it needs images, or uint8 arrays that hold one")
    planes = planes.reshape(-1, *planes.shape[-2:])
    if len(planes) not in (1, 3):
        raise UndefinedError("it needs one picture of 1 or 3 channels in each array")
    return np.moveaxis(np.broadcast_to(planes, (3, *planes.shape[1:])), 0, -1)
