"""Depthwise convolutions and pools, in vectors of channels."""

import math
from collections.abc import Callable

import numpy as np
from tvm import tirx

from quantline.runtime.compilers.tvm.cpu.copies import block_start, over_threads
from quantline.runtime.compilers.tvm.elements import Elements, Index
from quantline.runtime.compilers.tvm.lowering.operators import Sliding, inputs_of, shape_of, size_of
from quantline.runtime.compilers.tvm.tir import (
    Buffer,
    Expr,
    cast,
    dtype_name,
    filled,
    flat_index,
    greatest,
    least,
    load,
    unravel,
    vector_type,
)

_BAND_BYTES = 96 * 1024
_MOST_UNROLLED_TAPS = 7
_SUM_REGISTERS = 8


class SlidingWriter:
    """A task has one block of channels and a band of rows, which it first copies with padding."""

    def __init__(self, elements: Elements, sliding: Sliding, lanes: int) -> None:
        self._elements, self._f, self._sliding = elements, elements.function, sliding
        (self._x,) = inputs_of(elements.kernel.layer)
        self._windows, self._channels = sliding.windows, shape_of(self._x)[-1]
        is_max, stored = sliding.combine == "max", dtype_name(self._x)
        self._dtype = stored if is_max and "int" in stored else "float32"
        lowest = -math.inf if self._dtype == "float32" else int(np.iinfo(self._dtype).min)
        self._neutral = lowest if is_max else 0
        item = np.dtype(self._dtype).itemsize
        self._width = _block_width(self._channels, lanes * 4 // item)
        self._pixels = max(_SUM_REGISTERS // math.ceil(self._width * item / (4 * lanes)), 1)
        first, *others = self._windows
        self._line = [window.size + sum(window.pads) for window in others]
        fitting = _BAND_BYTES // (math.prod(self._line) * self._width * item * first.stride)
        self._bands = math.ceil(first.count / max(fitting, 2 * first.reach))
        self._band = math.ceil(first.count / self._bands)

    def write(self) -> None:
        f, first = self._f, self._windows[0]
        grid = [shape_of(self._x)[0], self._bands, math.ceil(self._channels / self._width)]
        with f.loop(math.prod(grid), over_threads(2 * size_of(self._x))) as task:
            self._image, band, block = map(f.bind, unravel(task, grid))
            self._top = f.bind(block_start(band, self._band, first.count))
            self._channel = f.bind(block_start(block, self._width, self._channels))
            reads_once = all(w.count == 1 or w.reach <= w.stride for w in self._windows)
            is_padded = any(any(window.pads) for window in self._windows)
            read = self._read_input if reads_once and not is_padded else self._copy_band()
            self._slide(read, self._weights())

    def _read_input(self, places: Index) -> Expr:
        """Compute the input at a position within the band."""
        f, row = self._f, self._top * self._windows[0].stride + places[0]
        vector = f.allocate(self._width, self._dtype, "vector")
        self._copy_pixel([row, *places[1:]], vector, 0)
        return f.bind(load(vector, 0, self._width))

    def _copy_pixel(self, places: Index, buffer: Buffer, start: Expr) -> None:
        with self._f.loop(self._width, "vectorized") as lane:
            value = self._elements.at(self._x, [self._image, *places, self._channel + lane])
            self._f.store(buffer, start + lane, cast(value, self._dtype))

    def _copy_band(self) -> Callable[[Index], Expr]:
        f, (first, *others), width = self._f, self._windows, self._width
        shape = [(self._band - 1) * first.stride + first.reach, *self._line, width]
        band = f.allocate(math.prod(shape), self._dtype, "band", "global")
        top = f.bind(self._top * first.stride - first.before)
        begin, end = f.bind(greatest(0 - top, 0)), f.bind(least(first.size - top, shape[0]))
        spans = [(begin, end), *((w.before, w.before + w.size) for w in others)]
        for axis, (low, high) in enumerate(spans):
            inner = math.prod(shape[axis + 1 : -1])
            for start, count in (
                (0, least(low, shape[axis])),
                (greatest(high, 0), shape[axis] - greatest(high, 0)),
            ):
                with f.loop(math.prod(shape[:axis])) as line, f.loop(count * inner) as pixel:
                    at = ((line * shape[axis] + start) * inner + pixel) * width
                    f.store(band, at, filled(self._neutral, self._dtype, width))
        sizes = [window.size for window in others]
        with f.loop(end - begin) as row, f.loop(math.prod(sizes)) as pixel:
            places = unravel(pixel, sizes)
            inside = [place + w.before for place, w in zip(places, others, strict=True)]
            at = flat_index([begin + row, *inside], shape)
            self._copy_pixel([top + begin + row, *places], band, at)
        return lambda places: load(band, flat_index(places, shape), width)

    def _weights(self) -> Buffer | None:
        """Copy the block's weights as floats."""
        f, weights, zero_points = self._f, self._sliding.weights, self._sliding.weight_zero_points
        if weights is None:
            return None
        taps, width = weights.size // self._channels, self._width
        block = f.allocate(taps * width, "float32", "weights")
        with f.loop(taps) as tap:
            vector = load(f.argument(weights), tap * self._channels + self._channel, width)
            vector = cast(vector, "float32")
            if zero_points is not None:
                vector -= cast(load(f.argument(zero_points), self._channel, width), "float32")
            f.store(block, tap * width, vector)
        return block

    def _slide(self, read: Callable[[Index], Expr], weights: Buffer | None) -> None:
        f, width = self._f, self._width
        *counts, length = [self._band, *(window.count for window in self._windows[1:])]
        pixels = math.ceil(length / math.ceil(length / self._pixels))
        with f.loop(math.prod(counts)) as line, f.loop(math.ceil(length / pixels)) as block:
            corner = [*unravel(line, counts), f.bind(block_start(block, pixels, length))]
            results = f.allocate(pixels * width, self._dtype, "results")
            self._combine(read, weights, corner, pixels, results)
            with f.loop(pixels) as pixel, f.loop(width, "vectorized") as lane:
                places = [*corner[:-1], corner[-1] + pixel]
                index = [self._image, self._top + places[0], *places[1:], self._channel + lane]
                self._elements.write(index, load(results, pixel * width + lane))

    def _combine(
        self,
        read: Callable[[Index], Expr],
        weights: Buffer | None,
        corner: Index,
        pixels: int,
        results: Buffer,
    ) -> None:
        """Compute neighbouring pixels together, as their windows share most of their values."""
        f, width, last = self._f, self._width, self._windows[-1]
        sums = f.allocate(pixels, vector_type(self._dtype, width), "sums")
        for pixel in range(pixels):
            f.store(sums, pixel, filled(self._neutral, self._dtype, width))
        unrolled = last.kernel if last.kernel <= _MOST_UNROLLED_TAPS and last.count > 1 else 1
        rolled = [*(window.kernel for window in self._windows[:-1]), last.kernel // unrolled]
        with f.loop(math.prod(rolled)) as turn:
            taps = zip(corner, unravel(turn, rolled), self._windows, strict=True)
            *outer, start = (place * w.stride + tap * w.dilation for place, tap, w in taps)
            values: dict[int, Expr] = {}
            for pixel, tap in np.ndindex(pixels, unrolled):
                if (shift := pixel * last.stride + tap * last.dilation) not in values:
                    values[shift] = f.bind(read([*outer, start + shift]))
                value, total = values[shift], load(sums, pixel)
                if weights is not None:
                    value = value * load(weights, (turn * unrolled + tap) * width, width)
                is_max = self._sliding.combine == "max"
                f.store(sums, pixel, tirx.max(total, value) if is_max else value + total)
        for pixel in range(pixels):
            f.store(results, pixel * width, load(sums, pixel))


def _block_width(channels: int, lanes: int) -> int:
    """Return the width that covers the channels with the fewest vectors; two of them, on a tie."""
    widths = [min(count * lanes, channels) for count in (2, 3, 1)]
    return min(widths, key=lambda width: math.ceil(channels / width) * math.ceil(width / lanes))
