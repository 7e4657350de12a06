"""Convolutions and matrix products, as tiles of sums in registers over packed weights."""

import math
from contextlib import nullcontext

import numpy as np

from quantline.runtime.compilers.cpus import InstructionSet
from quantline.runtime.compilers.tvm.cpu.copies import block_start, in_vectors, over_threads
from quantline.runtime.compilers.tvm.cpu.dots import INTEGER_DOTS, Dot, Pmaddubsw, Pmaddwd
from quantline.runtime.compilers.tvm.cpu.staging import InputRows
from quantline.runtime.compilers.tvm.cpu.tiles import Extent, Tile, ranked_tiles
from quantline.runtime.compilers.tvm.elements import Elements
from quantline.runtime.compilers.tvm.lowering.fusion import Kernel
from quantline.runtime.compilers.tvm.matrices import Matrices
from quantline.runtime.compilers.tvm.tir import (
    Buffer,
    Expr,
    cast,
    filled,
    least,
    load,
    type_name,
    unravel,
)
from quantline.signature import Array

_LEAST_ROWS_TO_WIDEN = 16  # with fewer, 8-bit weights are widened as they are read


class ProductWriter:
    """Writes one product's kernel. A task has one block of rows and one of outputs."""

    def __init__(self, kernel: Kernel, instructions: InstructionSet) -> None:
        self._matrices = Matrices(kernel)
        self._product = self._matrices.product
        self._use(INTEGER_DOTS[instructions.dot] if self._product.is_integer else Dot, instructions)
        if isinstance(self.dot, Pmaddubsw) and not Pmaddubsw.is_exact(self._weight_runs()):
            self._use(Pmaddwd, instructions)

    def _use(self, kind: type[Dot], instructions: InstructionSet) -> None:
        matrices = self._matrices
        self.dot = dot = kind(instructions.lanes)
        self._rows = InputRows(matrices.x, matrices.product, dot)
        self._steps = self._rows.run_count * self._rows.steps
        self.extent = Extent(
            matrices=matrices.count,
            rows=matrices.rows,
            depth=self._steps * dot.depth,
            outputs=matrices.outputs,
            row_values=matrices.channels * math.prod(w.stride for w in self._product.windows),
        )
        self.tiles = ranked_tiles(self.extent, dot, instructions.registers)

    def write(self, elements: Elements, tile: Tile | None) -> None:
        tile = tile or self.tiles[0]
        f, extent, dot, product = elements.function, self.extent, self.dot, self._product
        self._elements, self._f, self._tile = elements, f, tile
        self._width = tile.vectors * dot.lanes
        self._buffer = self._rows.write(elements)
        self._pair_totals = self._totals = None
        if isinstance(dot, Pmaddwd):
            self._pair_totals = self._rows.write_totals(f, self._buffer, product.groups, True)
        if product.weight_zero_points is not None:
            self._totals = self._rows.write_totals(f, self._buffer, product.groups, False)
        tiles, columns = math.ceil(extent.rows / tile.rows), math.ceil(extent.outputs / self._width)
        grid = [extent.matrices, math.ceil(tiles / tile.repeats), columns]
        work = extent.matrices * extent.rows * extent.outputs * (1 + extent.depth / 32)
        variants = dot.variants(f)
        with f.loop(math.prod(grid), over_threads(work)) as task:
            matrix, block, column = map(f.bind, unravel(task, grid))
            first_output = f.bind(block_start(column, self._width, extent.outputs))
            weights, start = self._task_weights(matrix, matrix * columns + column, first_output)
            with f.loop(least(tile.repeats, tiles - block * tile.repeats)) as repeat:
                first = f.bind(block_start(block * tile.repeats + repeat, tile.rows, extent.rows))
                results = f.allocate(tile.rows * self._width, dot.sum_type, "results")
                for condition, variant in variants:
                    with f.when(condition) if len(variants) > 1 else nullcontext():
                        self._multiply(variant, matrix, first, weights, start, results)
                self._finish(matrix, first, first_output, results)

    def _weight_runs(self) -> Array:
        """Return [groups, outputs, steps, depth], with zeros where a run ends within a step."""
        rows, weights = self._rows, self._product.weights
        assert weights is not None
        runs = weights.reshape(self._product.groups, self.extent.outputs, rows.run_count, -1)
        runs = np.pad(runs, [(0, 0)] * 3 + [(0, -rows.run_length % self.dot.depth)])
        return runs.reshape(*runs.shape[:2], self._steps, self.dot.depth)

    def _packed_weights(self) -> Array:
        """Return [groups, blocks of outputs, steps, vectors, lanes × depth]."""
        runs, outputs, width = self._weight_runs(), self.extent.outputs, self._width
        runs = np.pad(runs, [(0, 0), (0, max(width - outputs, 0)), (0, 0), (0, 0)])
        starts = [block_start(block, width, outputs) for block in range(math.ceil(outputs / width))]
        blocks = runs[
            :, np.add.outer(starts, range(width)).reshape(len(starts), -1, self.dot.lanes)
        ]
        packed = self.dot.arranged(blocks.transpose(0, 1, 4, 2, 3, 5))
        return np.ascontiguousarray(packed, np.int8 if packed.dtype == np.int8 else np.float32)

    def _excess(self) -> Array:
        """Return all that the sums have too much and that depends on the output alone."""
        own = self.dot.column_terms(self._weight_runs()).ravel()
        return np.asarray(own + self._matrices.zero_point_terms(self._rows.zero)).astype(np.int32)

    def _task_weights(self, matrix: Expr, block: Expr, first_output: Expr) -> tuple[Buffer, Expr]:
        """Return the buffer with a block's weights, and where they start in it."""
        f, dot, size = self._f, self.dot, self.extent.depth * self._width
        if self._product.weights is None:
            return self._packed_input(matrix, first_output), 0
        stored = f.argument(self._packed_weights())
        is_reused = self._tile.repeats * self._tile.rows >= _LEAST_ROWS_TO_WIDEN
        if type_name(stored) == dot.weight_type or not is_reused:
            return stored, block * size
        wide = f.allocate(size, dot.weight_type, "weights", "global")
        with in_vectors(f, size, 4 * dot.lanes) as place:
            f.store(wide, place, cast(load(stored, block * size + place), dot.weight_type))
        return wide, 0

    def _packed_input(self, matrix: Expr, first_output: Expr) -> Buffer:
        f, width = self._f, self._width
        packed = f.allocate(self.extent.depth * width, "float32", "weights", "global")
        with f.loop(self.extent.depth) as step:
            if self.extent.outputs < width:
                f.store(packed, step * width, filled(0, "float32", width))
            with f.loop(min(width, self.extent.outputs), "vectorized") as lane:
                value = self._matrices.second_input(
                    self._elements, matrix, step, first_output + lane
                )
                f.store(packed, step * width + lane, cast(value, "float32"))
        return packed

    def _row_start(self, matrix: Expr, row: Expr) -> Expr:
        return self._rows.start(self._matrices.pixel(matrix, row), self._matrices.group(matrix))

    def _multiply(
        self, dot: Dot, matrix: Expr, first: Expr, weights: Buffer, start: Expr, results: Buffer
    ) -> None:
        f, (height, vectors, _), rows = self._f, self._tile, self._rows
        starts = [f.bind(self._row_start(matrix, first + row)) for row in range(height)]
        sums = f.allocate(height * vectors, dot.sums, "sums")
        for place in range(height * vectors):
            f.store(sums, place, filled(0, dot.sum_type, dot.lanes))
        with f.loop(rows.run_count) as run, f.loop(rows.steps) as step:
            along = rows.run_start(run) + step * dot.depth
            at = start + (run * rows.steps + step) * self._width * dot.depth
            a: dict[int, list[Expr]] = {}
            b: dict[int, list[Expr]] = {}
            # The longer side is the outer one, so that fewer operands are live at once.
            for row, vector in sorted(
                np.ndindex(height, vectors), key=lambda p: p[vectors > height]
            ):
                if vector not in b:
                    column = dot.column(weights, at + vector * dot.lanes * dot.depth)
                    b[vector] = list(map(f.bind, column))
                if row not in a:
                    a[row] = list(map(f.bind, dot.row(self._buffer, starts[row] + along)))
                place = row * vectors + vector
                f.store(sums, place, dot.step(load(sums, place), a[row], b[vector]))
        for place in range(height * vectors):
            f.store(results, place * dot.lanes, load(sums, place))

    def _finish(self, matrix: Expr, first: Expr, first_output: Expr, results: Buffer) -> None:
        f, extent = self._f, self.extent
        excess = self._excess() if self._product.is_integer else None
        with (
            f.loop(self._tile.rows) as row,
            f.loop(min(self._width, extent.outputs), "vectorized") as lane,
        ):
            sums, place = (
                load(results, row * self._width + lane),
                matrix * extent.rows + first + row,
            )
            if self._pair_totals is not None:
                sums -= load(self._pair_totals, place)
            total = None if self._totals is None else load(self._totals, place)
            index = [matrix, first + row, first_output + lane]
            self._matrices.write(self._elements, index, sums, excess, total)
