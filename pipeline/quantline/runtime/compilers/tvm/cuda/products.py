"""Convolutions and matrix products, as implicit matrix products through shared memory."""

import math
from typing import NamedTuple

import numpy as np
from tvm import tirx

from quantline.runtime.compilers.tvm.cuda.operands import Operands, SharedTile
from quantline.runtime.compilers.tvm.cuda.steps import OUTPUTS, ROWS, WORDS, Step, place_of_sum
from quantline.runtime.compilers.tvm.cuda.threads import (
    THREADS,
    WARP,
    barrier,
    launched,
    power_of_two,
    shared_out,
)
from quantline.runtime.compilers.tvm.elements import Elements
from quantline.runtime.compilers.tvm.matrices import Matrices
from quantline.runtime.compilers.tvm.tir import Buffer, Expr, dtype_name, filled, load, unravel

_LONGEST_SIDE, _WARP_SIDE = 64, 32  # of a block's tile, and of a warp's
_ENOUGH_BLOCKS = 96  # about one for each multiprocessor of a large GPU
_ONES = 0x01010101


class Tile(NamedTuple):
    """A block's sums, and the depth that it holds in shared memory at a time."""

    rows: int
    outputs: int
    words: int

    @classmethod
    def fitting(cls, matrices: Matrices, words: int, has_mma: bool) -> "Tile":
        """At batch 1 the late layers have few rows, so tiles shrink until the GPU is occupied."""
        rows = min(max(power_of_two(matrices.rows), ROWS), _LONGEST_SIDE)
        outputs = min(max(power_of_two(matrices.outputs), OUTPUTS), _LONGEST_SIDE)
        while (
            max(rows, outputs) > ROWS
            and math.prod(cls(rows, outputs, 0).grid(matrices)) < _ENOUGH_BLOCKS
        ):
            rows, outputs = (rows // 2, outputs) if rows >= outputs else (rows, outputs // 2)
        slices = cls(rows, outputs, 0).warps[0]
        # Without `mma`, operands take more registers, which leaves fewer for the next stage.
        deepest = (64 if slices == THREADS // WARP else 32) // (1 if has_mma else 2)
        return cls(rows, outputs, max(min(power_of_two(words), deepest), slices * WORDS))

    def grid(self, matrices: Matrices) -> list[int]:
        down, across = matrices.rows / self.rows, matrices.outputs / self.outputs
        return [matrices.count, math.ceil(down), math.ceil(across)]

    @property
    def warps(self) -> list[int]:
        """Count them [in depth, down, across]. Those that a small tile spares split its depth."""
        down, across = math.ceil(self.rows / _WARP_SIDE), math.ceil(self.outputs / _WARP_SIDE)
        return [THREADS // WARP // (down * across), down, across]


class ProductWriter:
    def __init__(self, elements: Elements, arch: str) -> None:
        self._elements, self._f, self._matrices = (
            elements,
            elements.function,
            Matrices(elements.kernel),
        )
        self._step = Step.on(arch, dtype_name(self._matrices.x))
        words = math.ceil(self._matrices.depth / self._step.per_word)
        self._tile = tile = Tile.fitting(self._matrices, words, self._step.has_mma)
        self._stages = math.ceil(words / tile.words)
        self._sides = min(tile.rows, _WARP_SIDE), min(tile.outputs, _WARP_SIDE)
        self._tiles = self._sides[0] // ROWS, self._sides[1] // OUTPUTS

    def write(self) -> None:
        f, tile, grid = self._f, self._tile, self._tile.grid(self._matrices)
        with launched(f, math.prod(grid)) as (block, self._thread):
            matrix, down, across = map(f.bind, unravel(block, grid))
            first_row, first_output = down * tile.rows, across * tile.outputs
            operands = Operands(self._elements, self._matrices, self._step, matrix)
            a = SharedTile(f, self._thread, tile.rows, tile.words, *operands.rows(first_row))
            reader = operands.outputs(first_output, tile.outputs, tile.words)
            b = SharedTile(f, self._thread, tile.outputs, tile.words, *reader)
            sums, row_totals = self._multiply(a, b)
            self._finish(self._gathered(sums), row_totals, matrix, first_row, first_output)

    def _warp(self) -> list[Expr]:
        """Return its slice of the depth, its first row and its first output."""
        part, down, across = unravel(self._thread // WARP, self._tile.warps)
        return [part, down * self._sides[0], across * self._sides[1]]

    def _multiply(self, a: SharedTile, b: SharedTile) -> tuple[Buffer, Buffer | None]:
        f, tile, step, (part, top, left) = self._f, self._tile, self._step, self._warp()
        sums, row_totals = (
            f.allocate(count := 4 * math.prod(self._tiles), step.sum_type, "sums"),
            None,
        )
        with f.loop(count, "unrolled") as number:
            f.store(sums, number, filled(0, step.sum_type))
        if self._matrices.product.weight_zero_points is not None:
            row_totals = f.allocate(THREADS, "int32", "row_totals", "shared")
            f.store(row_totals, self._thread, filled(0, "int32"))
        a.fetch(0)
        b.fetch(0)
        with f.loop(self._stages) as stage:
            a.commit(stage)
            b.commit(stage)
            barrier(f)
            with f.when(stage + 1 < self._stages):
                a.fetch(stage + 1)
                b.fetch(stage + 1)
            with f.loop(tile.words // WORDS // tile.warps[0]) as turn:
                start = f.bind((turn * tile.warps[0] + part) * WORDS)
                step.write(
                    *(f, sums, self._tiles, self._thread % WARP),
                    lambda row, word: a.word(top + row, start + word),
                    lambda output, word: b.word(left + output, start + word),
                )
            if row_totals is not None:
                with f.when(self._thread < tile.rows), f.loop(tile.words) as word:
                    total, values = load(row_totals, self._thread), a.word(self._thread, word)
                    f.store(row_totals, self._thread, step.added(total, values, tirx.const(_ONES)))
            barrier(f)
        return sums, row_totals

    def _gathered(self, sums: Buffer) -> Buffer:
        """Pass the sums through shared memory, so that neighbouring threads store side by side."""
        f, tile, (part, top, left) = self._f, self._tile, self._warp()
        size = tile.warps[0] * tile.rows * (tile.outputs + 1)  # the spare column spreads the banks
        results = f.allocate(size, self._step.sum_type, "results", "shared")
        with f.loop(4 * math.prod(self._tiles), "unrolled") as number:
            row, output = place_of_sum(number, self._tiles[1], self._thread % WARP)
            f.store(results, self._place(part, top + row, left + output), load(sums, number))
        barrier(f)
        return results

    def _place(self, part: Expr, row: Expr, output: Expr) -> Expr:
        return (part * self._tile.rows + row) * (self._tile.outputs + 1) + output

    def _finish(
        self, results: Buffer, row_totals: Buffer | None, matrix: Expr, top: Expr, left: Expr
    ) -> None:
        f, tile, matrices, excess = self._f, self._tile, self._matrices, None
        if matrices.product.is_integer and (zero := matrices.product.zero_point):
            excess = matrices.zero_point_terms(zero).astype(np.int32)
        with shared_out(f, tile.rows * tile.outputs, self._thread) as (_, place):
            row, output = unravel(place, [tile.rows, tile.outputs])
            with f.when((top + row < matrices.rows) & (left + output < matrices.outputs)):
                first, *others = (
                    load(results, self._place(n, row, output)) for n in range(tile.warps[0])
                )
                total = None if row_totals is None else load(row_totals, row)
                index = [matrix, top + row, left + output]
                matrices.write(self._elements, index, sum(others, first), excess, total)
