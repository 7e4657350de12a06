"""The kernels in which a thread, or a small team of them, makes one element or one row."""

import itertools
import math

from tvm import tirx

from quantline.runtime.compilers.tvm.cuda.threads import THREADS, Team, launched, power_of_two
from quantline.runtime.compilers.tvm.cuda.windows import tap_places
from quantline.runtime.compilers.tvm.elements import Elements
from quantline.runtime.compilers.tvm.formulas import REDUCTIONS, real
from quantline.runtime.compilers.tvm.lowering.operators import (
    Rows,
    Sliding,
    inputs_of,
    shape_of,
    size_of,
)
from quantline.runtime.compilers.tvm.rows import write_row
from quantline.runtime.compilers.tvm.tir import Expr, cast, least, load, unravel

_ENOUGH_THREADS = 2**15  # to occupy a large GPU
_LEAST_SHARE, _LARGEST_POOL_TEAM = 8, 16  # of a window, in taps and in threads


def write_elementwise(elements: Elements) -> None:
    f, output = elements.function, elements.kernel.output
    with launched(f, math.ceil(size_of(output) / THREADS)) as (block, thread):
        index = [*map(f.bind, unravel(flat := block * THREADS + thread, shape_of(output)))]
        for box in itertools.product(*elements.kernel.pieces(output)):
            inside = [
                (low <= place) & (place < high)
                for place, (low, high) in zip(map(tirx.convert, index), box, strict=True)
            ]
            with f.when(tirx.all(flat < size_of(output), *inside)):
                elements.write(index, corner=[low for low, _ in box])


def write_rows(elements: Elements, rows: Rows) -> None:
    f, (x,) = elements.function, inputs_of(elements.kernel.layer)
    *outer, length = shape_of(x)
    members, count = min(power_of_two(length / 4), THREADS), math.prod(outer)
    with launched(f, math.ceil(count * members / THREADS)) as (block, thread):
        # Every thread must reach the barriers, so spare teams repeat the last row.
        row = least(block * (THREADS // members) + thread // members, count - 1)
        index = [*map(f.bind, unravel(row, outer))]
        write_row(elements, rows, index, Team(f, length, thread, members, 1))


def write_sliding(elements: Elements, sliding: Sliding) -> None:
    """Neighbouring threads take neighbouring channels. A team shares the taps of a large window."""
    f, (x,), windows = elements.function, inputs_of(elements.kernel.layer), sliding.windows
    shape, count = shape_of(elements.kernel.output), size_of(elements.kernel.output)
    taps = [window.kernel for window in windows]
    wanted = min(math.prod(taps) // _LEAST_SHARE, _ENOUGH_THREADS / count, _LARGEST_POOL_TEAM)
    teams = THREADS // (members := power_of_two(wanted))
    with launched(f, math.ceil(count / teams)) as (block, thread):
        index = [*map(f.bind, unravel(least(block * teams + thread % teams, count - 1), shape))]
        image, *pixel, channel = index

        def weight(tap: Expr) -> Expr:
            assert sliding.weights is not None
            stored = cast(load(f.argument(sliding.weights), tap * shape[-1] + channel), "float32")
            if sliding.weight_zero_points is None:
                return stored
            return stored - cast(load(f.argument(sliding.weight_zero_points), channel), "float32")

        def term(tap: Expr) -> Expr:
            value = f.allocate(1, "float32", "term")
            f.store(value, 0, real(REDUCTIONS[sliding.combine][1]))
            places, is_inside = tap_places(pixel, unravel(tap, taps), windows)
            with f.when(is_inside):
                read = cast(elements.at(x, [image, *places, channel]), "float32")
                f.store(value, 0, read if sliding.weights is None else read * weight(tap))
            return load(value, 0)

        team = Team(f, math.prod(taps), thread, members, teams)
        total = team.reduced(sliding.combine, term)
        with team.places(1):
            elements.write(index, total)
