"""The sizes of a product's register tile and cache block, ranked by a model of their cost."""

import math
from typing import NamedTuple

import numpy as np

from quantline.runtime.compilers.tvm.cpu.dots import Dot, Pmaddwd

_MOST_ROWS = 8  # each takes a register for its address
_IN_FLIGHT = 9  # independent sums that hide the latency of a step
_CACHED_BYTES = 160 * 1024  # of the rows in a block, which share a second-level cache with weights
_LEAST_TASKS = 8
_CROWDING = 1.3  # as timed on Zen 5


class Extent(NamedTuple):
    """A product as one of matrices: [rows, depth] × [depth, outputs], `matrices` times."""

    matrices: int
    rows: int
    depth: int
    outputs: int
    row_values: int  # of the input that are new in each row; windows overlap


class Tile(NamedTuple):
    """`rows` × `vectors` sums stay in registers. A task runs `repeats` on the same weights."""

    rows: int
    vectors: int
    repeats: int


def ranked_tiles(extent: Extent, dot: Dot, registers: int) -> list[Tile]:
    """Return those that fit the registers, the most promising first."""
    widest = min(math.ceil(extent.outputs / dot.lanes), 8)
    shapes = [
        (rows, vectors)
        for rows in range(1, min(extent.rows, _MOST_ROWS) + 1)
        for vectors in range(1, widest + 1)
        if _registers(rows, vectors, dot) <= registers
    ]
    shapes.sort(key=lambda shape: _cost(shape[0], shape[1], extent, dot))
    return [Tile(*shape, _repeats(*shape, extent, dot)) for shape in shapes]


def _registers(rows: int, vectors: int, dot: Dot) -> int:
    """The shorter side of the tile stays in registers, and the other passes through."""
    parts = 2 if isinstance(dot, Pmaddwd) else 1
    return rows * vectors + parts * min(rows, vectors) + dot.spare_registers


def _cost(rows: int, vectors: int, extent: Extent, dot: Dot) -> float:
    tiles = math.ceil(extent.rows / rows) * math.ceil(extent.outputs / (vectors * dot.lanes))
    arithmetic = max(rows * vectors * dot.cycles, _IN_FLIGHT)
    loads = (rows + vectors) * (2 if isinstance(dot, Pmaddwd) else 1)
    step = max(arithmetic, loads) + 0.25 * loads + 0.5
    crowding = _CROWDING if _is_crowded(rows, vectors, extent, dot) else 1
    return crowding * tiles * (step * extent.depth / dot.depth + 8 * rows * vectors + 10 * rows)


def _is_crowded(rows: int, vectors: int, extent: Extent, dot: Dot) -> bool:
    """With AVX-512 these fit, yet push the epilogue's constants or a window's addresses out."""
    has_window = extent.depth > extent.row_values
    is_wide = rows * vectors > 24 or (vectors > 4 and extent.rows > 2)
    return dot.lanes == 16 and (is_wide or (has_window and rows == _MOST_ROWS))


def _repeats(rows: int, vectors: int, extent: Extent, dot: Dot) -> int:
    tiles = math.ceil(extent.rows / rows)
    row_bytes = np.dtype(dot.row_type).itemsize * extent.row_values
    # The results of a block stay cached too, as each task writes only a part of their lines.
    fitting = max(_CACHED_BYTES // (rows * (row_bytes + 2 * extent.outputs)), math.ceil(64 / rows))
    columns = extent.matrices * math.ceil(extent.outputs / (vectors * dot.lanes))
    blocks = max(math.ceil(tiles / fitting), math.ceil(_LEAST_TASKS / columns))
    return math.ceil(tiles / min(blocks, tiles))
