"""Operators along the last axis: a thread takes a row, in vectors."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass

from quantline.runtime.compilers.tvm.cpu.copies import in_vectors, over_threads
from quantline.runtime.compilers.tvm.elements import Elements
from quantline.runtime.compilers.tvm.formulas import REDUCTIONS
from quantline.runtime.compilers.tvm.lowering.operators import Rows, inputs_of, shape_of, size_of
from quantline.runtime.compilers.tvm.rows import Term, write_row
from quantline.runtime.compilers.tvm.tir import Expr, Function, filled, load, unravel

_MOST_ON_STACK = 4096


def write_rows(elements: Elements, rows: Rows, lanes: int) -> None:
    f, (x,) = elements.function, inputs_of(elements.kernel.layer)
    *outer, length = shape_of(x)
    with f.loop(math.prod(outer), over_threads(4 * size_of(x))) as row:
        write_row(elements, rows, [*map(f.bind, unravel(row, outer))], _Loops(f, length, 4 * lanes))


@dataclass(frozen=True)
class _Loops:
    f: Function
    length: int
    widest: int

    def places(self, count: int) -> AbstractContextManager[Expr]:
        return in_vectors(self.f, count, self.widest)

    def kept(self, term: Term) -> Term:
        scope = "local" if self.length <= _MOST_ON_STACK else "global"
        values = self.f.allocate(self.length, "float32", "values", scope)
        with self.places(self.length) as place:
            self.f.store(values, place, term(place))
        return lambda place: load(values, place)

    def reduced(self, kind: str, term: Term) -> Expr:
        """Combine whole vectors lane by lane, then shorter ones as the lanes fold in halves."""
        f, (combine, neutral), done = self.f, REDUCTIONS[kind], 0
        width = min(self.widest, 1 << (self.length.bit_length() - 1))
        totals = f.allocate(width, "float32", "totals")
        f.store(totals, 0, filled(neutral, "float32", width))
        while True:
            if count := (self.length - done) // width:
                with f.loop(count) as block, f.loop(width, "vectorized") as lane:
                    value = term(done + block * width + lane)
                    f.store(totals, lane, combine(load(totals, lane), value))
                done += count * width
            if not (width := width // 2):
                return f.bind(load(totals, 0))
            f.store(totals, 0, combine(load(totals, 0, width), load(totals, width, width)))
