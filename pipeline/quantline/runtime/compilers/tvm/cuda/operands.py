"""Brings a block's part of the operands into shared memory, one stage of depth at a time."""

import math
from collections.abc import Callable

import numpy as np
from tvm import tirx

from quantline.runtime.compilers.tvm.cuda.steps import Step
from quantline.runtime.compilers.tvm.cuda.threads import THREADS, shared_out
from quantline.runtime.compilers.tvm.cuda.windows import tap_places
from quantline.runtime.compilers.tvm.elements import Elements, Index
from quantline.runtime.compilers.tvm.lowering.operators import shape_of
from quantline.runtime.compilers.tvm.matrices import Matrices
from quantline.runtime.compilers.tvm.tir import (
    Buffer,
    Expr,
    Function,
    cast,
    filled,
    flat_index,
    least,
    load,
    reinterpret,
    unravel,
    vector_type,
)

_WIDEST = 4  # words in one load
# Stores the words from a line of the tile and a place in the depth on, into a buffer at a place.
Reader = Callable[[Expr, Expr, Buffer, Expr], None]


class SharedTile:
    """`lines` rows or outputs, of `words` words each."""

    def __init__(
        self, f: Function, thread: Expr, lines: int, words: int, width: int, read: Reader
    ) -> None:
        """`read` gives `width` words at once."""
        self._f, self._thread, self._read, self._width = f, thread, read, width
        self._shape = [lines, words // width]
        self._stride = words + 4  # so that the 8 × 4 words that a warp reads are in different banks
        self._memory = f.allocate(lines * self._stride, "int32", "tile", "shared")
        turns = math.ceil(math.prod(self._shape) / THREADS)
        self._fetched = f.allocate(turns * width, "int32", "fetched") if turns <= 8 else None

    def word(self, line: Expr, word: Expr) -> Expr:
        return load(self._memory, line * self._stride + word)

    def fetch(self, stage: Expr) -> None:
        """Start to load a stage into registers, if it fits, while the one before is multiplied."""
        if self._fetched is not None:
            with shared_out(self._f, math.prod(self._shape), self._thread, kind="unrolled") as turn:
                line, place = unravel(turn[1], self._shape)
                word = (stage * self._shape[1] + place) * self._width
                self._read(line, word, self._fetched, turn[0] * self._width)

    def commit(self, stage: Expr) -> None:
        f, width = self._f, self._width
        count = math.prod(self._shape)
        with shared_out(
            f, count, self._thread, kind="serial" if self._fetched is None else "unrolled"
        ) as (turn, number):
            line, place = unravel(number, self._shape)
            at = line * self._stride + place * width
            if self._fetched is None:
                self._read(line, (stage * self._shape[1] + place) * width, self._memory, at)
            else:
                f.store(self._memory, at, load(self._fetched, turn * width, width))


class Operands:
    """Each method returns how many words its reader gives at once, and the reader.

    Past the depth, the rows hold zero bits. Lines past the matrix's end repeat its last one.
    """

    def __init__(self, elements: Elements, matrices: Matrices, step: Step, matrix: Expr) -> None:
        self._elements, self._f, self._matrices = elements, elements.function, matrices
        self._step, self._matrix = step, matrix

    def rows(self, first: Expr) -> tuple[int, Reader]:
        """The implicit matrix of a convolution: padding reads as the zero point."""
        f, matrices, per_word = self._f, self._matrices, self._step.per_word
        x, zero = matrices.x, np.full(per_word, matrices.product.zero_point, self._step.dtype)

        def element(line: Expr, along: Expr) -> Expr:
            index, is_inside = self._input_index(least(first + line, matrices.rows - 1), along)
            value = f.allocate(1, self._step.dtype, "value")
            f.store(value, 0, tirx.const(zero[0].item(), self._step.dtype))
            with f.when(is_inside):
                f.store(value, 0, cast(self._elements.at(x, index), self._step.dtype))
            return load(value, 0)

        if matrices.channels % per_word:
            return 1, self._packing(element)
        width = math.gcd(matrices.channels // per_word, _WIDEST)

        def read(line: Expr, word: Expr, buffer: Buffer, at: Expr) -> None:
            along = f.bind(word * per_word)
            index, is_inside = self._input_index(least(first + line, matrices.rows - 1), along)
            padding = tirx.Select(
                tirx.convert(along) < matrices.depth, int(zero.view(np.int32)[0]), 0
            )
            f.store(buffer, at, filled(padding, "int32", width))
            with f.when(is_inside & (along < matrices.depth)):
                values = load(f.argument(x), flat_index(index, shape_of(x)), width * per_word)
                f.store(buffer, at, tirx.reinterpret(vector_type("int32", width), values))

        return width, read

    def outputs(self, first: Expr, lines: int, words: int) -> tuple[int, Reader]:
        """Weights are padded with zeros to whole tiles of `lines` outputs and `words` of depth."""
        f, matrices, weights = self._f, self._matrices, self._matrices.product.weights

        def element(line: Expr, along: Expr) -> Expr:
            output = least(first + line, matrices.outputs - 1)
            value = matrices.second_input(self._elements, self._matrix, along, output)
            return cast(value, self._step.dtype)

        if weights is None:
            return 1, self._packing(element)
        flat = weights.reshape(matrices.count, matrices.outputs, matrices.depth)
        flat = flat if matrices.product.is_integer else flat.astype(self._step.dtype)
        rests = 0, -matrices.outputs % lines, -matrices.depth % (words * self._step.per_word)
        packed = np.ascontiguousarray(np.pad(flat, [(0, rest) for rest in rests])).view(np.int32)

        def read(line: Expr, word: Expr, buffer: Buffer, at: Expr) -> None:
            start = flat_index([self._matrix, first + line, word], packed.shape)
            f.store(buffer, at, load(f.argument(packed), start, _WIDEST))

        return _WIDEST, read

    def _input_index(self, row: Expr, along: Expr) -> tuple[Index, Expr]:
        matrices, windows = self._matrices, self._matrices.product.windows
        pixel = matrices.pixel(self._matrix, row)
        *taps, channel = unravel(along, [*(w.kernel for w in windows), matrices.channels])
        lead = len(pixel) - len(windows)
        places, is_inside = tap_places(pixel[lead:], taps, windows)
        channel += matrices.group(self._matrix) * matrices.channels
        return [*pixel[:lead], *places, channel], is_inside

    def _packing(self, element: Callable[[Expr, Expr], Expr]) -> Reader:
        """Make a reader of single words, for values that do not lie side by side in memory."""
        f, per_word = self._f, self._step.per_word
        bits = 32 // per_word

        def read(line: Expr, word: Expr, buffer: Buffer, at: Expr) -> None:
            packed = f.allocate(1, "uint32", "word")
            f.store(packed, 0, tirx.const(0, "uint32"))
            with f.loop(per_word, "unrolled") as part:
                along = f.bind(word * per_word + part)
                with f.when(along < self._matrices.depth):
                    value = cast(reinterpret(element(line, along), f"uint{bits}"), "uint32")
                    shift = cast(tirx.convert(part * bits), "uint32")
                    f.store(packed, 0, load(packed, 0) | (value << shift))
            f.store(buffer, at, reinterpret(load(packed, 0), "int32"))

        return read
