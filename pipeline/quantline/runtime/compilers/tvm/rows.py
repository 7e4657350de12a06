"""Softmax, layer normalization and reductions along the last axis, from a device's loops."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from tvm import tirx

from quantline.runtime.compilers.tvm.elements import Elements, Index
from quantline.runtime.compilers.tvm.formulas import REDUCTIONS, exp, real
from quantline.runtime.compilers.tvm.lowering.operators import Rows, inputs_of, shape_of
from quantline.runtime.compilers.tvm.tir import Expr, cast

Term = Callable[[Expr], Expr]  # of a place in the row


class RowLoops(Protocol):
    def places(self, count: int) -> AbstractContextManager[Expr]: ...

    def reduced(self, kind: str, term: Term) -> Expr: ...

    def kept(self, term: Term) -> Term:
        """Return the same term, from memory if that is quicker than computing it again."""


def write_row(elements: Elements, rows: Rows, index: Index, loops: RowLoops) -> None:
    f, (x,) = elements.function, inputs_of(elements.kernel.layer)
    length = shape_of(x)[-1]

    def read(place: Expr) -> Expr:
        return cast(elements.at(x, [*index, place]), "float32")

    if rows.kind in REDUCTIONS:
        total = loops.reduced(rows.kind, read)
        with loops.places(1):
            return elements.write([*index, 0], total)
    value = loops.kept(read) if elements.kernel.computes(x) else read
    if rows.kind == "softmax":
        peak = loops.reduced("max", value)
        term = loops.kept(lambda place: exp(f, value(place) - peak))
        factor = f.bind(real(1) / loops.reduced("sum", term))
    else:
        mean = f.bind(loops.reduced("sum", value) / real(length))

        def term(place: Expr) -> Expr:
            return f.bind(value(place) - mean)

        squares = loops.reduced("sum", lambda place: (gap := term(place)) * gap)
        factor = f.bind(real(1) / tirx.sqrt(squares / real(length) + real(rows.epsilon)))
    with loops.places(length) as place:
        elements.write([*index, place], term(place) * factor)
