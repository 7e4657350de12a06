"""Statistics in an .npz file: a JSON header, and arrays named `<tensor's position>.<field>`."""

import json
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path

import numpy as np

from quantline.calibrate.histogram import Histogram
from quantline.calibrate.statistics import Channels, Statistics, TensorStatistics
from quantline.files import replacing
from quantline.signature import Array

FORMAT_VERSION = 1


def save_statistics(statistics: Statistics, path: Path) -> None:
    with replacing(path) as temporary, temporary.open("wb") as stream:
        np.savez(stream, allow_pickle=False, **to_arrays(statistics))


def load_statistics(path: Path) -> Statistics:
    with np.load(path) as arrays:
        return from_arrays(arrays)


def to_arrays(statistics: Statistics) -> dict[str, Array]:
    entries, arrays = [], {}
    for position, (name, item) in enumerate(statistics.items()):
        entry = {
            "name": name,
            "low": item.low,
            "high": item.high,
            "samples": item.samples,
            "low_total": str(item.low_total),
            "high_total": str(item.high_total),
            "not_finite": item.not_finite,
            "channel_counts": {axis: part.count for axis, part in item.channels.items()},
        }
        entries.append(entry)
        arrays[f"{position}.histogram"] = np.stack([item.histogram.keys, item.histogram.counts])
        for axis, part in item.channels.items():
            rows = [part.low, part.high, part.total, part.squares]
            arrays[f"{position}.axis{axis}"] = np.stack(rows)
    header = json.dumps({"format_version": FORMAT_VERSION, "tensors": entries})
    return {"header": np.frombuffer(header.encode(), np.uint8), **arrays}


def from_arrays(arrays: Mapping[str, Array]) -> Statistics:
    statistics = {}
    for position, entry in enumerate(json.loads(arrays["header"].tobytes())["tensors"]):
        keys, counts = arrays[f"{position}.histogram"]
        channels = {}
        for axis, count in entry["channel_counts"].items():
            low, high, total, squares = arrays[f"{position}.axis{axis}"]
            channels[int(axis)] = Channels(low, high, total, squares, count)
        statistics[entry["name"]] = TensorStatistics(
            entry["low"],
            entry["high"],
            entry["samples"],
            Fraction(entry["low_total"]),
            Fraction(entry["high_total"]),
            Histogram(keys.astype(np.uint16), counts),
            channels,
            entry["not_finite"],
        )
    return statistics
