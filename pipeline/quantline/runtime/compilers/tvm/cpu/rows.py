"""Softmax, layer normalization and reductions, along the last axis."""

import math
from collections.abc import Callable

from tvm import tirx

from quantline.runtime.compilers.tvm.cpu.copies import in_vectors, over_threads
from quantline.runtime.compilers.tvm.elements import Elements
from quantline.runtime.compilers.tvm.formulas import REDUCTIONS, exp, real
from quantline.runtime.compilers.tvm.lowering.operators import Rows, inputs_of, shape_of, size_of
from quantline.runtime.compilers.tvm.tir import Expr, Function, cast, filled, load, unravel

_MOST_ON_STACK = 4096


def write_rows(elements: Elements, rows: Rows, lanes: int) -> None:
    f, (x,) = elements.function, inputs_of(elements.kernel.layer)
    (*outer, length), widest = shape_of(x), 4 * lanes
    scope = "local" if length <= _MOST_ON_STACK else "global"
    with f.loop(math.prod(outer), over_threads(4 * size_of(x))) as row:
        index = list(map(f.bind, unravel(row, outer)))

        def read(place: Expr) -> Expr:
            return cast(elements.at(x, [*index, place]), "float32")

        def stored(compute: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
            values = f.allocate(length, "float32", "values", scope)
            with in_vectors(f, length, widest) as place:
                f.store(values, place, compute(place))
            return lambda place: load(values, place)

        def reduced(kind: str, compute: Callable[[Expr], Expr]) -> Expr:
            return _reduced(f, kind, compute, length, widest)

        if rows.kind in REDUCTIONS:
            return elements.write([*index, 0], reduced(rows.kind, read))
        value = stored(read) if elements.kernel.computes(x) else read
        if rows.kind == "softmax":
            peak = reduced("max", value)
            term = stored(lambda place: exp(f, value(place) - peak))
            factor = f.bind(real(1) / reduced("sum", term))
        else:
            mean = f.bind(reduced("sum", value) / real(length))

            def term(place: Expr) -> Expr:
                return f.bind(value(place) - mean)

            variance = reduced("sum", lambda place: term(place) * term(place)) / real(length)
            factor = f.bind(real(1) / tirx.sqrt(variance + real(rows.epsilon)))
        with in_vectors(f, length, widest) as place:
            elements.write([*index, place], term(place) * factor)


def _reduced(
    f: Function, kind: str, compute: Callable[[Expr], Expr], length: int, widest: int
) -> Expr:
    """Combine whole vectors lane by lane, then ever shorter ones as the lanes fold in halves."""
    (combine, neutral), done = REDUCTIONS[kind], 0
    width = min(widest, 1 << (length.bit_length() - 1))
    totals = f.allocate(width, "float32", "totals")
    f.store(totals, 0, filled(neutral, "float32", width))
    while True:
        if count := (length - done) // width:
            with f.loop(count) as block, f.loop(width, "vectorized") as lane:
                value = compute(done + block * width + lane)
                f.store(totals, lane, combine(load(totals, lane), value))
            done += count * width
        if not (width := width // 2):
            return f.bind(load(totals, 0))
        f.store(totals, 0, combine(load(totals, 0, width), load(totals, width, width)))
