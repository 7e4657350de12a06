"""Loops that compute every element of a tensor on its own, in vectors along the last axis."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import onnx_ir as ir

from quantline.runtime.compilers.tvm.elements import Elements, Index
from quantline.runtime.compilers.tvm.lowering.operators import shape_of, size_of
from quantline.runtime.compilers.tvm.tir import Expr, Function, least, unravel

_LEAST_PARALLEL_WORK = 20_000  # elements; waking the threads costs more than fewer do
_LEAST_VECTOR = 5
_LONGEST_ROW = 4096  # a longer one is shared among threads too


def over_threads(work: float) -> Literal["parallel", "serial"]:
    return "parallel" if work >= _LEAST_PARALLEL_WORK else "serial"


def block_start(block: Expr, width: int, size: int) -> Expr:
    """The last block moves back to end with the axis, so no loop needs a remainder."""
    return block * width if size % width == 0 else least(block * width, max(size - width, 0))


@contextmanager
def in_vectors(f: Function, size: int, widest: int) -> Iterator[Expr]:
    """Yield an index that covers the range. It may meet a position twice."""
    if size < _LEAST_VECTOR:  # LLVM vectorizes the loop around this one instead
        with f.loop(size, "unrolled") as place:
            yield place
        return
    width = min(widest, 1 << (size.bit_length() - 1))
    if size % width and size % (width // 2) == 0 and width > 8:
        width //= 2
    with f.loop(math.ceil(size / width)) as block:
        start = f.bind(block_start(block, width, size))
        with f.loop(width, "vectorized") as lane:
            yield start + lane


def each_element(
    elements: Elements, value: ir.Value, lanes: int, visit: Callable[[Index, Sequence[int]], None]
) -> None:
    """Call `visit` with an index and the corner of its piece, inside loops that cover the value."""
    f, shape = elements.function, shape_of(value)
    if not shape:
        return visit([], [])
    *outer, last = elements.kernel.pieces(value)
    for box in itertools.product(*outer):
        corner, sizes = [start for start, _ in box], [stop - start for start, stop in box]
        # A long row is cut into parts, which count as one more outer axis.
        parts = math.ceil(shape[-1] / _LONGEST_ROW) if len(last) == 1 else 1
        work = size_of(value) * math.prod(sizes) / math.prod(shape[:-1])
        tasks, inner = (sizes[:-1], sizes[-1]) if math.prod(sizes[:-1]) > 7 else (sizes, None)
        with f.loop(math.prod(tasks) * parts, over_threads(work)) as task:
            *places, part = map(f.bind, unravel(task, [*tasks, parts]))
            with f.loop(inner or 1) as row:
                places += [row] if inner else []
                index = [start + place for start, place in zip(corner, places, strict=True)]
                for start, stop in last:
                    length = math.ceil((stop - start) / parts)
                    first = start + block_start(part, length, stop - start)
                    with in_vectors(f, length, 4 * lanes) as place:
                        visit([*index, first + place], [*corner, start])


def write_elementwise(elements: Elements, lanes: int) -> None:
    each_element(
        elements,
        elements.kernel.output,
        lanes,
        lambda index, corner: elements.write(index, corner=corner),
    )
