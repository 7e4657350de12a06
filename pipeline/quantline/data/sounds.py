"""From sound files to a model's waveform, and to its length or mask."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from quantline.data.extras import import_extra
from quantline.data.limits import require_affordable
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.signature import Array, InputSpec, Shape, shape_text

Role = Literal["waveform", "length", "mask", "rate"]

_FEATURE_NAMES = re.compile(r"feat|mel|spectr|fbank|mfcc")
_LONG_SECONDS = 60  # attention over more than this takes gigabytes


def sound_roles(inputs: Sequence[InputSpec]) -> list[Role]:
    """Say what each input takes from a sound file, or refuse the model."""
    roles = list(map(_role, inputs)) if len(inputs) > 1 else list[Role](["waveform"])
    waves = [spec for spec, role in zip(inputs, roles, strict=True) if role == "waveform"]
    if len(waves) != 1:
        raise QuantlineError(
            f"Sound files cannot feed the inputs {'; '.join(s.name for s in waves or inputs)}. "
            "They give one waveform, and integers to inputs named like `length`, `mask` or "
            "`sr`. Give the samples as .npz files."
        )
    _time_axis(waves[0])
    return roles


def fixed_length(inputs: Sequence[InputSpec]) -> int | None:
    """Return the samples of sound that the model takes at once, if it fixes that."""
    wave = inputs[sound_roles(inputs).index("waveform")]
    return _shape(wave)[_time_axis(wave)]


def usual_rate(files: Sequence[Path]) -> int:
    """Return the sample rate that most of the files have."""
    return Counter(_header(path)[1] for path in files).most_common(1)[0][0]


@dataclass(frozen=True)
class SoundReader:
    """A reader that makes one input's samples from sound files."""

    spec: InputSpec
    role: Role
    batch_size: int
    rate: int
    length: int | None  # None leaves each file as long as it is

    def read(self, paths: Sequence[Path]) -> Array:
        return self.of([_waveform(path, self.rate)[: self.length] for path in paths])

    def of(self, waves: Sequence[Array]) -> Array:
        if self.role == "rate":
            return np.full(
                [size or 1 for size in self.spec.shape or ()], self.rate, self.spec.dtype
            )
        if self.role == "length":
            counts = np.array(list(map(len, waves)), self.spec.dtype)
            return counts.reshape(()) if self.spec.shape == () else counts
        rows = np.zeros((len(waves), self.length or len(waves[0])), np.float32)
        for row, wave in zip(rows, waves, strict=True):
            row[: len(wave)] = 1 if self.role == "mask" else wave
        shape = [len(rows), *[1] * (len(_shape(self.spec)) - 1)]
        shape[_time_axis(self.spec)] = rows.shape[1]
        is_pcm = self.role == "waveform" and self.spec.dtype.kind != "f"
        values = _as_pcm(rows, self.spec.dtype) if is_pcm else rows
        return np.asarray(values, self.spec.dtype).reshape(shape)


@dataclass(frozen=True)
class SoundFrameReader:
    """Gives [steps, the input's own axes]. Silence stands before the sound, and fills its end."""

    spec: InputSpec
    frames: SoundReader
    length: int
    step: int

    def read(self, paths: Sequence[Path]) -> Array:
        wave = _waveform(paths[0], self.frames.rate)
        count, before = math.ceil(len(wave) / self.step), max(self.length - self.step, 0)
        require_affordable(self.spec.name, (count, self.length))
        wave = np.pad(wave, (before, count * self.step - len(wave)))
        starts = range(0, count * self.step, self.step)
        return np.stack([self.frames.of([wave[start : start + self.length]]) for start in starts])


def frame_readers(
    inputs: Sequence[InputSpec], rate: int, length: int | None, step: int | None
) -> list[SoundFrameReader]:
    """Return a reader for each input, which cuts a file into steps."""
    roles = sound_roles(inputs)
    wave = inputs[roles.index("waveform")]
    shape, axis = _shape(wave), _time_axis(wave)
    takes = f"{wave.name!r} is {shape_text(shape)}"
    if axis and shape[0] not in (1, None):
        raise QuantlineError(f"{takes}, and a stream is one sound. Export it with a batch of 1.")
    if not (length := length or shape[axis]):
        raise QuantlineError(f"{takes}, so set frame_length to the samples that one step takes.")
    if shape[axis] not in (None, length):
        raise QuantlineError(f"{takes}, but frame_length is {length}. Make the two agree.")
    return [
        SoundFrameReader(spec, SoundReader(spec, role, 1, rate, length), length, step or length)
        for spec, role in zip(inputs, roles, strict=True)
    ]


def sound_readers(
    inputs: Sequence[InputSpec], files: Sequence[Path], rate: int, one_length: bool
) -> tuple[list[SoundReader], list[str]]:
    """Return a reader for each input, and notes on the files whose length does not suit it."""
    roles = sound_roles(inputs)
    wave = inputs[roles.index("waveform")]
    shape, axis = _shape(wave), _time_axis(wave)
    batch, length = (shape[0] or 1) if axis else 1, shape[axis]
    counts = {path: math.ceil(n * rate / own) for path in files for n, own in [_header(path)]}
    if length is None and (one_length or batch > 1):
        length = max(counts.values())
    notes = []
    if length and set(counts.values()) != {length}:
        cropped = sum(count > length for count in counts.values())
        padded = sum(count < length for count in counts.values())
        notes.append(
            f"{wave.name!r} takes {length:,} values ({length / rate:.3g} s), so {cropped} sound "
            f"file(s) are cropped to their start, and {padded} are padded with silence."
        )
    long = [path for path, count in counts.items() if count > _LONG_SECONDS * rate]
    if long and shape[axis] is None:
        notes.append(
            f"{len(long)} sound file(s) last over {_LONG_SECONDS} s and are fed whole, first "
            f"{shown(long[0])}. If memory runs short, cut them up, or set input_shape."
        )
    pairs = zip(inputs, roles, strict=True)
    return [SoundReader(spec, role, batch, rate, length) for spec, role in pairs], notes


def _role(spec: InputSpec) -> Role:
    name = spec.name.lower()
    if "mask" in name:
        return "mask"
    is_count = spec.dtype.kind in "iu" and len(spec.shape or ()) <= 1
    if is_count and re.search(r"^(sr|fs)\b|rate", name):
        return "rate"
    return "length" if is_count and re.search(r"len|size|num_?samples", name) else "waveform"


def _shape(spec: InputSpec) -> Shape:
    return (None, None) if spec.shape is None else spec.shape


def _time_axis(spec: InputSpec) -> int:
    """Return the axis of time. Any other but the batch must be one channel."""
    shape = _shape(spec)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    if axes[:1] == [0] and len(axes) > 1:
        axes = axes[1:]
    if all(shape[axis] is None for axis in axes):  # as in [batch, channels, time]
        axes = axes[-1:]
    takes = f"{spec.name!r} ({spec.dtype}, {shape_text(shape)})"
    is_mask = "mask" in spec.name.lower()
    if len(axes) != 1 or (_FEATURE_NAMES.search(spec.name.lower()) and not is_mask):
        raise QuantlineError(
            f"{takes} takes features, such as a mel spectrogram, or several channels; sound files "
            "give a mono waveform. Run the model's own feature extractor on them, and save each "
            "result as a .npy file; or export the model with that step inside."
        )
    if not (
        is_mask or spec.dtype.kind == "f" or spec.dtype.name in ("int8", "uint8", "int16", "int32")
    ):
        raise QuantlineError(
            f"{takes} takes no waveform, which is of floats, or of integers of up to 32 bits. "
            "Give the samples as .npy files."
        )
    return axes[0]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    soundfile = import_extra("soundfile", "audio")
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as sound:
            yield sound
    except (OSError, ValueError, soundfile.LibsndfileError) as error:
        cause = getattr(error, "error_string", None) or getattr(error, "strerror", error)
        raise QuantlineError(
            f"{shown(path)} is not a readable sound file ({str(cause).rstrip('.')}). "
            "Save it as WAV or FLAC, or remove it."
        ) from error


def _header(path: Path) -> tuple[int, int]:
    """Return the count of frames and the sample rate."""
    with _opened(path) as sound:
        return sound.frames, sound.samplerate


def _waveform(path: Path, rate: int) -> Array:
    """Read a file as mono float32 in −1 to 1, at `rate`."""
    from scipy.signal import resample_poly

    with _opened(path) as sound:
        wave, own = sound.read(dtype="float32", always_2d=True).mean(axis=1), sound.samplerate
    if not (wave.size and np.isfinite(wave).all()):
        cause = "NaN or infinity" if wave.size else "no sound"
        raise QuantlineError(f"{shown(path)} holds {cause}. Replace it or remove it.")
    if (peak := np.abs(wave).max()) > 2:  # a mix may overshoot a little
        raise QuantlineError(
            f"{shown(path)} holds floats up to {peak:.4g}, but sound spans -1 to 1. "
            "Scale it to that range, or save it as 16-bit PCM."
        )
    return np.asarray(np.clip(wave if own == rate else resample_poly(wave, rate, own), -1, 1))


def _as_pcm(wave: Array, dtype: np.dtype[Any]) -> Array:
    """Scale to the type's whole range. Silence lies in its middle."""
    limits = np.iinfo(dtype)
    half = (limits.max - limits.min + 1) // 2
    values = np.rint(wave.astype(np.float64) * half) + (limits.min + half)
    return np.asarray(np.clip(values, limits.min, limits.max))
