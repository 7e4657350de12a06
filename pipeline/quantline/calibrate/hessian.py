"""Estimates each layer's Hessian for GPTQ, from a sample of the vectors that it multiplies."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np

from quantline.data.padding import with_less_padding
from quantline.data.samples import Sample
from quantline.files import replacing
from quantline.graph.editing import attribute, name_of
from quantline.graph.layers import Layer
from quantline.parallel import ordered_map
from quantline.signature import Array, Feed

_SAMPLES = 48  # each gives many input vectors, so more add time and little else
# For each layer, over all samples. A narrow layer has few correlations to estimate.
_MOST_VECTORS, _LEAST_VECTORS, _VECTORS_PER_INPUT = 3072, 2048, 32
_BUFFER = 512  # vectors; fewer at a time would leave the products waiting for memory
# Columns. Ignoring correlations between blocks keeps time and memory linear in a layer's width.
_MAX_BLOCK = 768


@dataclass
class Hessian:
    """Sums over a layer's input vectors, whose elements go by channel, and within one by tap."""

    blocks: list[Array]  # Σ x·xᵀ over consecutive elements: each [groups, size, size]
    total: Array  # Σ x: [groups, width]
    count: int = 0

    @classmethod
    def empty(cls, layer: Layer) -> "Hessian":
        width, channels = layer.weight.size // layer.channels, layer.input_channels // layer.groups
        # A block holds all taps of its input channels, as those are the most alike.
        parts = np.array_split(np.arange(channels), min(-(-width // _MAX_BLOCK), channels))
        sizes = [part.size * (width // channels) for part in parts]
        blocks = [np.zeros((layer.groups, size, size), np.float32) for size in sizes]
        return cls(blocks, np.zeros((layer.groups, width), np.float32))

    def add(self, vectors: Array) -> None:
        """Add [groups, width, count] vectors."""
        self.total += vectors.sum(axis=2)
        self.count += vectors.shape[2]
        start = 0
        for block in self.blocks:
            part = vectors[:, start : (start := start + block.shape[1])]
            block += part @ part.transpose(0, 2, 1)


def hessian_owners(layers: Mapping[str, Layer]) -> dict[str, str]:
    """Name for each layer the first that multiplies the same vectors, as queries and keys do.

    Twins share theirs too.
    """
    first: dict[object, str] = {}
    owners = {}
    for name, layer in layers.items():
        if layer.is_plain_product:
            keys = layer.twin_key, name if layer.is_convolution else layer.input
            owners[name] = next((first[key] for key in keys if key in first), name)
            first |= dict.fromkeys(keys, owners[name])
    return owners


class HessianSampler:
    """Rides along on a pass over the samples: `draw` on any thread, then `add` in their order."""

    def __init__(self, layers: Mapping[str, Layer], samples: Sequence[Sample]) -> None:
        owners = hessian_owners(layers)
        self._layers = {name: layers[name] for name in owners.values()}
        self._readers = {
            (owner, layers[name].input): layers[name] for name, owner in owners.items()
        }
        self._digests = {sample.digest for sample in samples[:_SAMPLES]}
        self._hessians = {name: Hessian.empty(layer) for name, layer in self._layers.items()}
        self._waiting: dict[str, list[Array]] = {name: [] for name in self._layers}

    def draw(self, sample: Sample, feed: Feed, tensors: Mapping[str, Array]) -> dict[str, Array]:
        if sample.digest not in self._digests:
            return {}
        random, vectors = np.random.default_rng(int(sample.digest[:16], 16)), dict[str, Array]()
        for (name, source), layer in self._readers.items():
            if (tensor := tensors.get(name_of(source))) is None:
                continue  # its branch was not taken
            if not layer.is_convolution:
                tensor = with_less_padding(feed, tensor)
            wanted = _VECTORS_PER_INPUT * self._hessians[name].total.shape[1]
            wanted = min(max(wanted, _LEAST_VECTORS), _MOST_VECTORS)
            drawn = draw_inputs(layer, tensor, -(-wanted // len(self._digests)), random)
            vectors[name] = np.concatenate([vectors[name], drawn], 2) if name in vectors else drawn
        return vectors

    def add(self, drawn: Mapping[str, Array]) -> None:
        for name, vectors in drawn.items():
            self._waiting[name].append(vectors)
        self._multiply(_BUFFER)

    def finish(self) -> dict[str, Hessian]:
        self._multiply(1)
        return self._hessians

    def _multiply(self, least: int) -> None:
        def multiply(name: str) -> None:
            vectors, self._waiting[name] = np.concatenate(self._waiting[name], axis=2), []
            self._hessians[name].add(vectors)

        due = [n for n, parts in self._waiting.items() if sum(p.shape[2] for p in parts) >= least]
        list(ordered_map(multiply, due))


def save_hessians(hessians: Mapping[str, Hessian], path: Path, key: str) -> None:
    """Save them under a `key`, which is a hash of all that they depend on."""
    arrays: dict[str, Any] = {"key": np.array(key), "names": np.array(list(hessians), str)}
    for position, hessian in enumerate(hessians.values()):
        arrays[f"{position}.total"] = hessian.total
        arrays[f"{position}.counts"] = np.array([hessian.count, len(hessian.blocks)])
        arrays |= {f"{position}.{n}": block for n, block in enumerate(hessian.blocks)}
    with replacing(path) as temporary, temporary.open("wb") as stream:
        np.savez(stream, **arrays)


def are_saved(path: Path, key: str) -> bool:
    with suppress(OSError, ValueError, EOFError, KeyError, BadZipFile), np.load(path) as arrays:
        return bool(arrays["key"] == key)
    return False


def load_hessian(path: Path, name: str) -> Hessian:
    """Read one layer's. Together they can be larger than the model."""
    with np.load(path) as arrays:
        position = arrays["names"].tolist().index(name)
        count, blocks = arrays[f"{position}.counts"].tolist()
        products = [arrays[f"{position}.{n}"] for n in range(blocks)]
        return Hessian(products, arrays[f"{position}.total"], count)


def draw_inputs(layer: Layer, tensor: Array, count: int, random: np.random.Generator) -> Array:
    """Draw up to `count` finite input vectors of the layer: [groups, width, count]."""
    if layer.is_convolution:
        vectors = _windows(layer, tensor, count, random)
    else:
        rows = tensor.reshape(-1, tensor.shape[-1])
        vectors = rows[random.choice(len(rows), min(count, len(rows)), replace=False)].T
    if not (finite := np.isfinite(vectors)).all():
        vectors = vectors[:, finite.all(axis=0)]
    return vectors.reshape(layer.groups, len(vectors) // layer.groups, vectors.shape[1])


def _windows(layer: Layer, tensor: Array, count: int, random: np.random.Generator) -> Array:
    """Draw convolution windows, with zeros for the padding: [channels · taps, count]."""
    keys = ("strides", "dilations", "pads")
    settings = (tuple(attribute(layer.node, key, ())) for key in keys)
    mode, size = attribute(layer.node, "auto_pad", ""), tensor.shape[2:]
    grid, stride, taps = _geometry(layer.weight.shape[2:], size, mode, *settings)
    total = len(tensor) * math.prod(grid)
    drawn = np.sort(random.choice(total, min(count, total), replace=False))
    batch, *place = np.unravel_index(drawn, (len(tensor), *grid))
    flat, inside = batch, np.True_
    for axis, extent in enumerate(size):
        points = place[axis] * stride[axis] + taps[:, axis, None]
        flat, inside = flat * extent + points, inside & (points >= 0) & (points < extent)
    by_channel = np.moveaxis(tensor, 1, 0).reshape(tensor.shape[1], -1)
    windows = by_channel.take(flat * inside, axis=1)
    if not inside.all():
        windows *= inside
    return windows.reshape(tensor.shape[1] * len(taps), drawn.size)


class _Geometry(NamedTuple):
    grid: list[int]  # the result's size
    stride: Array
    taps: Array  # [taps, axes]: where each lies in the first window, padding included


@lru_cache(maxsize=1024)
def _geometry(
    kernel: tuple[int, ...], size: tuple[int, ...], mode: str, *settings: tuple[int, ...]
) -> _Geometry:
    ones, extent = (1,) * len(kernel), np.array(size)
    stride, dilation = (np.array(setting or ones) for setting in settings[:2])
    reach = (np.array(kernel) - 1) * dilation
    before, after = np.reshape(settings[2] or [0] * 2 * len(kernel), (2, -1))
    if mode.startswith("SAME"):
        padding = np.maximum((extent - 1) // stride * stride + reach + 1 - extent, 0)
        before = (padding + (mode == "SAME_LOWER")) // 2
        after = padding - before
    grid = (extent + before + after - reach - 1) // stride + 1
    return _Geometry(grid.tolist(), stride, np.array(list(np.ndindex(*kernel))) * dilation - before)
