"""Estimates each layer's Hessian for GPTQ, from a sample of the vectors that it multiplies."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantline.calibrate.collect import inputs_among, observe_samples
from quantline.data.padding import with_less_padding
from quantline.data.samples import Sample
from quantline.graph.editing import attribute, name_of
from quantline.graph.layers import Layer
from quantline.progress import Progress
from quantline.runtime.protocol import Runtime
from quantline.signature import Array

_VECTORS = 4096  # for each layer, over all samples
_BUFFER = 384  # vectors; fewer at a time would leave the products waiting for memory
# Columns. Ignoring correlations between blocks keeps time and memory linear in a layer's width.
_MAX_BLOCK = 1152


@dataclass(frozen=True)
class Block:
    columns: Array  # of `Layer.rows`
    products: Array  # Σ x·xᵀ: [groups, columns, columns]


class Hessian:
    def __init__(self, layer: Layer) -> None:
        width = layer.weight.size // layer.channels
        # A block holds all taps of its input channels, as those are the most alike.
        by_channel = np.arange(width).reshape(-1, layer.input_channels // layer.groups)
        count = min(-(-width // _MAX_BLOCK), by_channel.shape[1])
        parts = [part.ravel() for part in np.array_split(by_channel, count, axis=1)]
        groups = layer.groups
        self.blocks = [Block(p, np.zeros((groups, p.size, p.size), np.float32)) for p in parts]
        self.total = np.zeros((groups, width), np.float32)
        self.count = 0
        self._waiting: list[Array] = []

    def add(self, vectors: Array) -> None:
        self._waiting.append(vectors)
        if sum(waiting.shape[1] for waiting in self._waiting) >= _BUFFER:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        vectors, self._waiting = np.concatenate(self._waiting, axis=1), []
        self.total += vectors.sum(axis=1)
        self.count += vectors.shape[1]
        for block in self.blocks:
            part = vectors if len(self.blocks) == 1 else vectors.take(block.columns, axis=2)
            block.products[...] += part.transpose(0, 2, 1) @ part


def collect_hessians(
    runtime: Runtime,
    model: ir.Model,
    layers: Mapping[str, Layer],
    samples: Sequence[Sample],
    progress: Progress,
) -> dict[str, Hessian]:
    count = -(-_VECTORS // len(samples))

    def draw(sample: Sample, tensors: Mapping[str, Array]) -> dict[str, Array]:
        random = np.random.default_rng(int(sample.digest[:16], 16))
        feed, vectors = inputs_among(tensors, model), {}
        for name, layer in layers.items():
            tensor = tensors[name_of(layer.input)]
            if not layer.is_convolution:
                tensor = with_less_padding(feed, tensor)
            vectors[name] = draw_inputs(layer, tensor, count, random)
        return vectors

    hessians = {name: Hessian(layer) for name, layer in layers.items()}
    inputs = [name_of(layer.input) for layer in layers.values()]
    drawn = observe_samples(runtime, model, inputs, samples, draw)
    for vectors in progress.track(drawn, len(samples), "sampling layer inputs"):
        for name, part in vectors.items():
            hessians[name].add(part)
    for item in hessians.values():
        item.flush()
    return hessians


def draw_inputs(layer: Layer, tensor: Array, count: int, random: np.random.Generator) -> Array:
    """Draw up to `count` finite input vectors of the layer: [groups, count, width]."""
    if layer.is_convolution:
        vectors = _windows(layer, tensor, count, random)
    else:
        rows = tensor.reshape(-1, 1, tensor.shape[-1])
        vectors = rows[random.choice(len(rows), min(count, len(rows)), replace=False)]
    vectors = vectors[np.isfinite(vectors).all(axis=(1, 2))]
    drawn, taps, channels = vectors.shape
    grouped = vectors.reshape(drawn, taps, layer.groups, channels // layer.groups)
    return grouped.transpose(2, 0, 1, 3).reshape(layer.groups, drawn, taps * grouped.shape[3])


def _windows(layer: Layer, tensor: Array, count: int, random: np.random.Generator) -> Array:
    """Draw convolution windows, with zeros for the padding: [count, taps, channels]."""
    kernel, size = np.array(layer.weight.shape[2:]), np.array(tensor.shape[2:])
    stride = np.array(attribute(layer.node, "strides", 1))
    dilation = np.array(attribute(layer.node, "dilations", 1))
    reach = (kernel - 1) * dilation
    before, after = np.reshape(attribute(layer.node, "pads", [0] * 2 * kernel.size), (2, -1))
    if (mode := attribute(layer.node, "auto_pad", "")).startswith("SAME"):
        padding = np.maximum((size - 1) // stride * stride + reach + 1 - size, 0)
        before = (padding + (mode == "SAME_LOWER")) // 2
        after = padding - before
    grid = (len(tensor), *((size + before + after - reach - 1) // stride + 1))
    total = math.prod(grid)
    batch, *place = np.unravel_index(random.choice(total, min(count, total), replace=False), grid)
    taps = np.array(list(np.ndindex(*kernel))) * dilation
    points = (np.stack(place, axis=1) * stride - before)[:, None] + taps
    inside = ((points >= 0) & (points < size)).all(axis=2)
    flat = np.ravel_multi_index(tuple(np.moveaxis(points, 2, 0)), tuple(size), mode="clip")
    windows = tensor.reshape(*tensor.shape[:2], math.prod(size))[batch[:, None], :, flat]
    return np.asarray(windows * inside[:, :, None])
