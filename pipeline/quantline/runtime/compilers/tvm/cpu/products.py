"""Convolutions and matrix products, as tiles of sums in registers over packed weights."""

import math
from contextlib import nullcontext

import numpy as np

from quantline.runtime.compilers.tvm.cpu.copies import block_start, in_vectors, over_threads
from quantline.runtime.compilers.tvm.cpu.dots import Dot, Pmaddwd
from quantline.runtime.compilers.tvm.cpu.staging import InputRows
from quantline.runtime.compilers.tvm.cpu.tiles import Extent, Tile
from quantline.runtime.compilers.tvm.elements import Elements, Index
from quantline.runtime.compilers.tvm.lowering.fusion import Kernel
from quantline.runtime.compilers.tvm.lowering.operators import (
    Product,
    inputs_of,
    operator_of,
    shape_of,
)
from quantline.runtime.compilers.tvm.tir import Buffer, Expr, cast, filled, least, load, unravel
from quantline.signature import Array

_LEAST_ROWS_TO_WIDEN = 16  # with fewer, 8-bit weights are widened as they are read


class ProductWriter:
    """Writes one product's kernel. A task has one block of rows and one of outputs."""

    def __init__(self, kernel: Kernel, dot: Dot) -> None:
        product = operator_of(kernel.layer)
        assert kernel.layer is not None
        assert isinstance(product, Product)
        self._product, self.dot, self._inputs = product, dot, inputs_of(kernel.layer)
        self._rows = InputRows(self._inputs[0], product, dot)
        *pixels, outputs = shape_of(kernel.layer.outputs[0])
        # Each of the leading positions has its own second matrix, if that is an input.
        self._batch = pixels[:-1] if product.weights is None else []
        self._pixels = pixels[len(self._batch) :]
        self._steps = self._rows.run_count * self._rows.steps
        self.extent = Extent(
            count=product.groups * math.prod(self._batch),
            rows=math.prod(self._pixels),
            depth=self._steps * dot.depth,
            outputs=outputs // product.groups,
            row_values=self._rows.channels * math.prod(w.stride for w in product.windows),
        )

    def write(self, elements: Elements, tile: Tile) -> None:
        f, extent, dot, product = elements.function, self.extent, self.dot, self._product
        self._elements, self._f, self._tile = elements, f, tile
        self._width = tile.vectors * dot.lanes
        self._buffer = self._rows.write(elements)
        self._pair_totals = self._totals = None
        if isinstance(dot, Pmaddwd):
            self._pair_totals = self._rows.write_totals(f, self._buffer, product.groups, True)
        if product.weight_zero_points is not None:
            self._totals = self._rows.write_totals(f, self._buffer, product.groups, False)
        if product.is_integer:
            self._excess = f.argument(self._column_terms())
        tiles, columns = math.ceil(extent.rows / tile.rows), math.ceil(extent.outputs / self._width)
        grid = [extent.count, math.ceil(tiles / tile.repeats), columns]
        work = extent.count * extent.rows * extent.outputs * (1 + extent.depth / 32)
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
        blocks = runs[:, np.add.outer(starts, range(width)).reshape(len(starts), -1, self.dot.lanes)]
        packed = self.dot.arranged(blocks.transpose(0, 1, 4, 2, 3, 5))
        return np.ascontiguousarray(packed, np.int8 if self._product.is_integer else np.float32)

    def _column_terms(self) -> Array:
        """Σ (a − z)(b − w) = Σ ab − z·Σ (b − w) − w·Σ a. Return all that depends on b alone."""
        runs, rows, zero_points = self._weight_runs(), self._rows, self._product.weight_zero_points
        totals = runs.sum((2, 3), np.int64).ravel()
        if zero_points is not None:
            totals -= zero_points * rows.run_count * rows.run_length
        return np.asarray(self.dot.column_terms(runs).ravel() + rows.zero * totals).astype(np.int32)

    def _task_weights(self, matrix: Expr, block: Expr, first_output: Expr) -> tuple[Buffer, Expr]:
        """Return the buffer with a block's weights, and where they start in it."""
        f, dot, size = self._f, self.dot, self.extent.depth * self._width
        if self._product.weights is None:
            return self._packed_input(matrix, first_output), 0
        stored = f.argument(self._packed_weights())
        is_reused = self._tile.repeats * self._tile.rows >= _LEAST_ROWS_TO_WIDEN
        if not (isinstance(dot, Pmaddwd) and is_reused):
            return stored, block * size
        wide = f.allocate(size, dot.weight_type, "weights", "global")
        with in_vectors(f, size, 4 * dot.lanes) as place:
            f.store(wide, place, cast(load(stored, block * size + place), dot.weight_type))
        return wide, 0

    def _packed_input(self, matrix: Expr, first_output: Expr) -> Buffer:
        f, other, width = self._f, self._inputs[1], self._width
        packed = f.allocate(self.extent.depth * width, "float32", "weights", "global")
        with f.loop(self.extent.depth) as step:
            if self.extent.outputs < width:
                f.store(packed, step * width, filled(0, "float32", width))
            with f.loop(min(width, self.extent.outputs), "vectorized") as lane:
                index = [*self._batch_index(matrix, shape_of(other)), step, first_output + lane]
                value = cast(self._elements.at(other, index), "float32")
                f.store(packed, step * width + lane, value)
        return packed

    def _batch_index(self, matrix: Expr, shape: tuple[int, ...]) -> Index:
        places = unravel(matrix, self._batch)
        return [places[axis] if shape[axis - 2] > 1 else 0 for axis in range(2 - len(shape), 0)]

    def _row_start(self, matrix: Expr, row: Expr) -> Expr:
        index = unravel(row, self._pixels)
        if self._product.weights is None:
            batch = self._batch_index(matrix, shape_of(self._inputs[0]))
            return self._rows.start([*batch, *index], 0)
        return self._rows.start(index, matrix)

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
            for row, vector in sorted(np.ndindex(height, vectors), key=lambda p: p[vectors > height]):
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
        """Correct a tile's sums, and pass them through all that is fused behind the product."""
        f, extent, product = self._f, self.extent, self._product
        group = 0 if product.weights is None else matrix
        with f.loop(self._tile.rows) as row:
            index = [*unravel(matrix, self._batch), *unravel(first + row, self._pixels)]
            with f.loop(min(self._width, extent.outputs), "vectorized") as lane:
                output = group * extent.outputs + first_output + lane
                result, place = load(results, row * self._width + lane), group * extent.rows + first + row
                if product.is_integer:
                    result -= load(self._excess, output)
                if self._pair_totals is not None:
                    result -= load(self._pair_totals, place)
                if product.weight_zero_points is not None:
                    zero_points = f.argument(product.weight_zero_points)
                    result -= cast(load(zero_points, output), "int32") * load(self._totals, place)
                self._elements.write([*index, output], result)
