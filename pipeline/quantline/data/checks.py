"""One pass over the samples that rejects bad ones and hashes the rest."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from quantline.data.samples import Sample
from quantline.data.steps import Frames
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.parallel import ordered_map
from quantline.progress import Progress
from quantline.signature import Array, InputSpec, shape_text

ADVISED_SAMPLES = 20
_OVERSHOOT = 48  # cubic and Lanczos resizing ring past 0 and 255
_DARKEST_PEAK = 8  # no set of photos is this dark; 0–1 and normalized data are
_PIXEL_MEAN = 16  # a mean_value this large belongs to 0–255 data


@dataclass(frozen=True)
class CheckedSamples:
    samples: dict[str, Sample]  # by content hash, so each counts once
    sizes: dict[str, int]  # the count of values in each
    notes: list[str]


@dataclass(frozen=True)
class _Inspection:
    sample: Sample
    peaks: list[float]  # for each input
    is_plain: bool
    is_dark: bool
    items: int
    size: int


def check_samples(given: Sequence[Sample], progress: Progress) -> CheckedSamples:
    samples: dict[str, Sample] = {}
    sizes: dict[str, int] = {}
    peaks, plain, dark, items = np.zeros(len(given[0].parts[0])), [], [], 0
    for seen in progress.track(ordered_map(_inspect, given), len(given), "checking samples"):
        sizes[seen.sample.digest] = seen.size
        items += seen.items * (seen.sample.digest not in samples)
        dark += [seen.sample.path] * (seen.is_dark and not seen.is_plain)
        samples.setdefault(seen.sample.digest, seen.sample)
        peaks = np.maximum(peaks, seen.peaks)
        plain += [seen.sample.path] * seen.is_plain
    for (reader, paths), peak in zip(given[0].parts[0], peaks, strict=True):
        check_brightness(reader.spec, peak, paths[0].parent)

    notes = []
    if repeats := len(given) - len(samples):
        notes.append(f"{repeats} sample(s) repeat another and count once.")
    if plain:
        notes.append(
            f"{len(plain)} sample(s) are single-coloured, first {shown(plain[0])}. They tell "
            "nothing of real ranges; remove them, or check the step that made them."
        )
    if dark:
        notes.append(
            f"{len(dark)} sample(s) have no pixel above 1, first {shown(dark[0])}. "
            "If they are 0–1 data, multiply them by 255."
        )
    if items < ADVISED_SAMPLES:
        notes.append(
            f"Only {items} distinct sample(s): ranges may miss real data. "
            "Use 20 to 100 from the training or validation set."
        )
    return CheckedSamples(samples, sizes, notes)


def _inspect(sample: Sample) -> _Inspection:
    (sources,) = sample.parts
    arrays = [(reader.spec, reader.read(paths)) for reader, paths in sources]
    for (spec, array), (_, paths) in zip(arrays, sources, strict=True):
        check_batch(spec, array, paths)
    content, stepping = hashlib.sha256(), sample.stepping
    for spec, array in sorted(arrays, key=lambda pair: pair[0].name):
        content.update(f"{array.shape}".encode() + spec.stored(array).tobytes())
    peaks = [float(array.max(initial=0)) for _, array in arrays]
    is_plain = any(_is_single_coloured(spec, array) for spec, array in arrays)
    is_dark = any(spec.is_image and spec.stored(array).max() <= 1 for spec, array in arrays)
    images = len(arrays[0][1]) if arrays[0][1].ndim == 4 else len(sources[0][1])  # in its batch
    if isinstance(stepping, Frames):  # its first axis is no batch, and one step may well be silent
        is_plain, images = False, 1
    hashed = replace(sample, digest=content.hexdigest() + stepping.digest_suffix)
    size = sum(array.size for _, array in arrays)
    return _Inspection(hashed, peaks, is_plain, is_dark, len(sample.items) or images, size)


def _is_single_coloured(spec: InputSpec, array: Array) -> bool:
    if array.ndim != 4 or array.shape[spec.channel_axis] not in (1, 3) or not array.size:
        return False
    planes = np.moveaxis(array, spec.channel_axis, 1)
    is_picture = spec.is_image or (spec.dtype.kind == "f" and min(planes.shape[2:]) > 1)
    return is_picture and bool((planes == planes[:, :, :1, :1]).all(axis=(1, 2, 3)).any())


def check_batch(spec: InputSpec, array: Array, paths: Sequence[Path]) -> None:
    """Check the batch that was read from `paths`, and blame the file that is at fault."""
    parts = np.split(array, len(paths)) if len(paths) > 1 else [array]
    for path, part in zip(paths, parts, strict=True):
        check_values(spec, part, path)


def check_values(spec: InputSpec, array: Array, path: Path) -> None:
    if array.dtype.kind not in "biuf":
        raise QuantlineError(f"{shown(path)} holds {array.dtype}. Save it as {spec.dtype}.")
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(spec.dtype, copy=False)
    if not (np.isfinite(array).all() and np.isfinite(converted).all()):
        raise QuantlineError(
            f"{shown(path)} holds NaN or infinity. Remove or repair it; "
            "if it is raw, check cal_data_type."
        )
    if spec.runtime_type == "nv12" and any(side % 2 for side in _sides(spec, array)):
        raise QuantlineError(
            f"{shown(path)} gives {shape_text(_sides(spec, array))} pixels, but nv12 needs even "
            "sides. Set input_shape, or add a transformer that resizes or crops."
        )
    if spec.is_image:
        pixels = spec.unnormalized(array)
        if pixels.min() < -_OVERSHOOT or pixels.max() > 255 + _OVERSHOOT:
            raise _not_pixels(spec, f"{shown(path)} spans {array.min():.4g} to {array.max():.4g}")
    elif spec.dtype.kind != "f" and not np.array_equal(array, converted):
        raise QuantlineError(
            f"{shown(path)} holds values that {spec.name!r}, of type {spec.dtype}, cannot take. "
            f"Save it as {spec.dtype}, and check that the folders follow the order of input_name."
        )


def _sides(spec: InputSpec, array: Array) -> tuple[int, ...]:
    return np.moveaxis(array, spec.channel_axis, 1).shape[2:]


def check_brightness(spec: InputSpec, peak: float, folder: Path) -> None:
    """Refuse samples on the wrong scale, judging by `peak`, their largest value as read."""
    finding = f"The samples from {shown(folder)} reach {peak:.4g}"
    expects_pixels = spec.is_image or max(spec.mean, default=0) >= _PIXEL_MEAN
    if spec.samples_are_normalized:
        shrinks = 255 * max(map(abs, spec.scale), default=1) < _DARKEST_PEAK
        if expects_pixels and shrinks and peak > 4 * _DARKEST_PEAK:
            raise _not_pixels(spec, finding)
    elif expects_pixels and peak < _DARKEST_PEAK:
        raise _not_pixels(spec, f"No sample from {shown(folder)} exceeds {peak:.4g}")


def _not_pixels(spec: InputSpec, finding: str) -> QuantlineError:
    if spec.samples_are_normalized:
        return QuantlineError(
            f"{finding}, which is not what mean_value and scale_value make of 0–255 pixels, but "
            "cal_data_normalized is true (the default for a nash march). If the samples are "
            "pixels, set cal_data_normalized: false."
        )
    if_normalized = " If they are normalized already, set cal_data_normalized: true."
    if not spec.is_image:
        return QuantlineError(
            f"{finding}, but mean_value is meant for 0–255 data, so they would be normalized "
            f"twice.{if_normalized} If they are 0–1, multiply them by 255."
        )
    return QuantlineError(
        f"{finding}, but input_type_train {spec.train_type} means 0–255 pixels. Keep the samples "
        "as pixels (after read_mode skimage, add `Scale: {scale_value: 255}`) and normalize with "
        "mean_value and scale_value, or set input_type_train: featuremap to feed them as they are."
        " For raw files, check cal_data_type too." + if_normalized * bool(spec.mean or spec.scale)
    )
