"""Silero VAD, and recordings of speech with pauses and noise."""

import wave
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.cache import ModelFolder
from benchmarks.models.families import WHISPER_RATE, babble
from benchmarks.models.wheels import read_from_wheel

WHEEL, MEMBER = "silero-vad==6.3", "silero_vad/data/silero_vad.onnx"
RATE, FRAME_LENGTH, FRAME_STEP = WHISPER_RATE, 576, 512
CALIBRATION_COUNT, EVALUATION_COUNT = 60, 40
UTTERANCES_PER_FILE = 2
FULL_SCALE = 2**15
CONFIG = {
    "cal_data_dir": "calibration",
    "state": {"stateN": "state"},
    "input_values": {"sr": RATE},
    "sample_rate": RATE,
    "frame_length": FRAME_LENGTH,
    "frame_step": FRAME_STEP,
    "metric": "binary",
}


def prepare(folder: ModelFolder) -> None:
    folder.float_model.write_bytes(read_from_wheel(WHEEL, MEMBER))
    random = np.random.default_rng(0)
    utterances = babble(UTTERANCES_PER_FILE * (CALIBRATION_COUNT + EVALUATION_COUNT))
    counts = {folder.calibration: CALIBRATION_COUNT, folder.evaluation: EVALUATION_COUNT}
    for samples, count in counts.items():
        samples.root.mkdir()
        for index in range(count):
            _write_wav(samples.root / f"{index:03d}.wav", _recording(utterances, random))


def read_frames(path: Path) -> np.ndarray:
    """As (steps, 1, length). Each frame starts with the end of the one before, or with zeros."""
    with wave.open(str(path)) as file:
        sound = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(FULL_SCALE)
    padded = np.pad(sound, (FRAME_LENGTH - FRAME_STEP, 0))
    return np.lib.stride_tricks.sliding_window_view(padded, FRAME_LENGTH)[::FRAME_STEP, None].copy()


def _recording(utterances: Iterator[np.ndarray], random: np.random.Generator) -> np.ndarray:
    parts = []
    for _ in range(UTTERANCES_PER_FILE):
        words = next(utterances)[: round(random.uniform(0.8, 2.2) * RATE)]
        parts += [np.zeros(round(random.uniform(0.2, 1.2) * RATE))]
        parts += [words / words.std() * _gain(random, -8, 0)]
    length = round(random.uniform(3, 6) * RATE)
    speech = np.pad(np.concatenate(parts), (0, length))[:length]
    sound = speech + _noise(length, random) * _gain(random, -40, -3)
    return sound / np.abs(sound).max() * _gain(random, -26, -1)


def _noise(length: int, random: np.random.Generator) -> np.ndarray:
    """Of unit power, and of any colour from white to brown."""
    spectrum = np.fft.rfft(random.standard_normal(length))
    hertz = np.maximum(np.fft.rfftfreq(length, 1 / RATE), 50)
    noise = np.fft.irfft(spectrum / hertz ** random.uniform(0, 1), length)
    return noise / noise.std()


def _gain(random: np.random.Generator, least_db: float, most_db: float) -> float:
    return 10 ** (random.uniform(least_db, most_db) / 20)


def _write_wav(path: Path, sound: np.ndarray) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(np.rint(sound * FULL_SCALE).astype("<i2").tobytes())
