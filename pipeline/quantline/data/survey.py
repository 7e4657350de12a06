"""One pass over the samples that rejects bad ones and hashes the rest."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantline.data.samples import Reader, Sample
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.parallel import ordered_map
from quantline.progress import Progress
from quantline.signature import Array, InputSpec

ADVISED_SAMPLES = 20
_OVERSHOOT = 48  # cubic and Lanczos resizing ring past 0 and 255
_DARKEST_PEAK = 8  # no set of photos is this dark; 0–1 and normalized data are

Sources = Sequence[tuple[Reader, Sequence[Path]]]


@dataclass(frozen=True)
class Survey:
    samples: dict[str, Sample]  # by content hash, so each counts once
    notes: list[str]


def survey_samples(all_sources: Sequence[Sources], progress: Progress) -> Survey:
    samples: dict[str, Sample] = {}
    peaks = np.zeros(len(all_sources[0]))
    inspected = ordered_map(_inspect, all_sources)
    for sample, sample_peaks in progress.track(inspected, len(all_sources), "checking samples"):
        samples.setdefault(sample.digest, sample)
        peaks = np.maximum(peaks, sample_peaks)
    for (reader, paths), peak in zip(all_sources[0], peaks, strict=True):
        check_brightness(reader.spec, peak, paths[0].parent)

    notes = []
    if repeats := len(all_sources) - len(samples):
        notes.append(f"{repeats} sample(s) repeat another and count once.")
    if len(samples) < ADVISED_SAMPLES:
        notes.append(
            f"Only {len(samples)} distinct sample(s): ranges may miss real data. "
            "Use 20 to 100 from the training or validation set."
        )
    return Survey(samples, notes)


def _inspect(sources: Sources) -> tuple[Sample, list[float]]:
    content, peaks = hashlib.sha256(), {}
    for reader, paths in sorted(sources, key=lambda source: source[0].spec.name):
        array = reader.read(paths)
        check_values(reader.spec, array, paths[0])
        content.update(f"{array.shape}".encode() + reader.spec.stored(array).tobytes())
        peaks[reader.spec.name] = float(array.max(initial=0))
    return Sample(sources, content.hexdigest()), [peaks[reader.spec.name] for reader, _ in sources]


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
    if spec.is_image:
        if array.min() < -_OVERSHOOT or array.max() > 255 + _OVERSHOOT:
            raise _not_pixels(spec, f"{shown(path)} spans {array.min():.4g} to {array.max():.4g}")
    elif spec.dtype.kind != "f" and not np.array_equal(array, converted):
        raise QuantlineError(
            f"{shown(path)} holds values that {spec.name!r}, of type {spec.dtype}, cannot take. "
            f"Save it as {spec.dtype}, and check that the folders follow the order of input_name."
        )


def check_brightness(spec: InputSpec, peak: float, folder: Path) -> None:
    if spec.is_image and peak < _DARKEST_PEAK:
        raise _not_pixels(spec, f"No sample from {shown(folder)} exceeds {peak:.4g}")


def _not_pixels(spec: InputSpec, finding: str) -> QuantlineError:
    return QuantlineError(
        f"{finding}, but input_type_train {spec.train_type} means 0–255 pixels. Keep the samples "
        "as pixels (after read_mode skimage, add `Scale: {scale_value: 255}`) and normalize with "
        "mean_value and scale_value, or set input_type_train: featuremap to feed them as they are."
    )
