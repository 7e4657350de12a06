"""A product's input as rows in memory: padded, and in the type that its instruction takes."""

import math
from collections.abc import Sequence

import onnx_ir as ir
from tvm import tirx

from quantline.runtime.compilers.tvm.cpu.copies import each_element, in_vectors, over_threads
from quantline.runtime.compilers.tvm.cpu.dots import Dot, Pmaddwd
from quantline.runtime.compilers.tvm.elements import Elements, Index
from quantline.runtime.compilers.tvm.lowering.operators import Product, shape_of
from quantline.runtime.compilers.tvm.tir import (
    Buffer,
    Expr,
    Function,
    cast,
    dtype_name,
    filled,
    flat_index,
    load,
    type_name,
    unravel,
)


class InputRows:
    """A row is what one output pixel reads: a few runs of values that lie side by side."""

    def __init__(self, x: ir.Value, product: Product, dot: Dot) -> None:
        self._x, self._dot, self._windows = x, dot, product.windows
        windows, (*outer, channels) = product.windows, shape_of(x)
        lead = outer[: len(outer) - len(windows)]
        self.shape = [*lead, *(window.count for window in windows)]
        self._padded = [*lead, *(w.size + sum(w.pads) for w in windows), channels]
        self.channels = channels // product.groups
        # With channels last, the taps along the last axis of the window make one run.
        joins = bool(windows) and product.groups == 1 and windows[-1].dilation == 1
        self._taps = [window.kernel for window in windows[: len(windows) - joins]]
        self.run_count = math.prod(self._taps)
        self.run_length = self.channels * (windows[-1].kernel if joins else 1)
        self.steps = math.ceil(self.run_length / dot.depth)  # in a run
        self._offset = dot.offset(dtype_name(x), product.zero_point)
        self.zero = product.zero_point + self._offset  # how 0.0 is written in the rows

    def start(self, index: Index, group: Expr) -> Expr:
        """Return where the row of an output pixel begins."""
        strides = [1] * (len(index) - len(self._windows)) + [w.stride for w in self._windows]
        corner = [place * stride for place, stride in zip(index, strides, strict=True)]
        return flat_index([*corner, group * self.channels], self._padded)

    def run_start(self, run: Expr) -> Expr:
        taps = unravel(run, self._taps)
        places = [tap * window.dilation for tap, window in zip(taps, self._windows, strict=False)]
        return flat_index(places, self._padded[-1 - len(self._windows) :])

    def write(self, elements: Elements) -> Buffer:
        """Return the rows' buffer, which is the input's own if that will do."""
        f, x, dot = elements.function, self._x, self._dot
        is_padded = list(shape_of(x)) != self._padded
        is_ready = dtype_name(x) == dot.row_type and self.run_length % dot.depth == 0
        if is_ready and not is_padded and not elements.kernel.computes(x):
            return f.argument(x)
        size, slack = math.prod(self._padded), 2 * dot.lanes + dot.depth  # vectors read past a run
        rows, zero = f.allocate(size + slack, dot.row_type, "rows", "global"), self.zero
        f.store(rows, size, filled(zero, dot.row_type, slack))
        if is_padded:
            self._write_margins(f, rows)
        before = [0] * (len(self.shape) - len(self._windows)) + [w.before for w in self._windows]

        def copy(index: Index, corner: Sequence[int]) -> None:
            value = elements.at(x, index, corner)
            if self._offset:  # in 8 bits the sum wraps, to the same result
                wide = (
                    dot.row_type
                    if "float" in type_name(value) and dot.row_type == "int16"
                    else None
                )
                value = cast(cast(value, wide or dtype_name(x)), dot.row_type)
                value += cast(tirx.const(self._offset, "int32"), dot.row_type)
            places = [place + shift for place, shift in zip(index, [*before, 0], strict=True)]
            f.store(rows, flat_index(places, self._padded), cast(value, dot.row_type))

        each_element(elements, x, dot.lanes, copy)
        return rows

    def _write_margins(self, f: Function, rows: Buffer) -> None:
        first = len(self.shape) - len(self._windows)
        for axis, window in enumerate(self._windows, first):
            inner, outer = math.prod(self._padded[axis + 1 :]), math.prod(self._padded[:axis])
            for start, count in zip((0, window.before + window.size), window.pads, strict=True):
                if count:
                    with f.loop(outer) as line, in_vectors(f, count * inner, 32) as place:
                        at = (line * self._padded[axis] + start) * inner + place
                        f.store(rows, at, filled(self.zero, self._dot.row_type))

    def write_totals(self, f: Function, rows: Buffer, groups: int, of_pairs: bool) -> Buffer:
        """Sum each row's values or, `of_pairs`, its terms of Winograd's inner product."""
        count = math.prod(self.shape)
        totals = f.allocate(groups * count, "int32", "totals", "global")
        work = groups * count * (self.run_count * self.run_length + 32) / 8
        with f.loop(groups * count, over_threads(work)) as task:
            group, *index = unravel(task, [groups, *self.shape])
            start = f.bind(self.start(index, group))
            total = self._pair_total if of_pairs else self._total
            f.store(totals, task, total(f, rows, start))
        return totals

    def _total(self, f: Function, rows: Buffer, start: Expr) -> Expr:
        total = f.allocate(1, "int32", "total")
        f.store(total, 0, filled(0, "int32"))
        with f.loop(self.run_count) as run, f.loop(self.run_length) as place:
            value = load(rows, start + self.run_start(run) + place)
            f.store(total, 0, load(total, 0) + cast(value, "int32"))
        return load(total, 0)

    def _pair_total(self, f: Function, rows: Buffer, start: Expr) -> Expr:
        dot = self._dot
        assert isinstance(dot, Pmaddwd)
        whole, rest = divmod(self.steps, dot.lanes // 2)
        sums = f.allocate(2, dot.sums, "sums")  # the second has each run's last, short vector
        for part in (0, 1):
            f.store(sums, part, filled(0, "int32", dot.lanes))
        with f.loop(self.run_count) as run:
            first = f.bind(start + self.run_start(run))
            for part, count in enumerate((whole, int(rest > 0))):
                if count:
                    with f.loop(count) as vector:
                        terms = dot.row_terms(rows, first + (vector + part * whole) * 2 * dot.lanes)
                        f.store(sums, part, load(sums, part) + terms)
        lanes = [(0, lane) for lane in range(0, dot.lanes, 2)] + [(1, 2 * n) for n in range(rest)]
        return sum(tirx.Shuffle([load(sums, part)], [lane]) for part, lane in lanes)
