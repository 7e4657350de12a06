"""Blocks of threads: their launch, their barrier, and what several threads compute together."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from tvm import ir, tirx

from quantline.runtime.compilers.tvm.formulas import REDUCTIONS, real
from quantline.runtime.compilers.tvm.rows import Term
from quantline.runtime.compilers.tvm.tir import Expr, Function, load

WARP, THREADS = 32, 128  # of a block


@contextmanager
def launched(f: Function, blocks: int) -> Iterator[tuple[Expr, Expr]]:
    """Yield the block's number and the thread's."""
    with (
        _axis(f, "blockIdx.x", blocks) as block,
        _axis(f, "threadIdx.x", THREADS) as thread,
        # Otherwise ptxas spills registers to fit more blocks.
        f.block(lambda body: tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", 1, body)),
    ):
        yield block, thread


@contextmanager
def _axis(f: Function, name: str, count: int) -> Iterator[Expr]:
    axis = tirx.IterVar(ir.Range(count), tirx.Var(name, "int32"), tirx.IterVar.ThreadIndex, name)
    with f.block(lambda body: tirx.AttrStmt(axis, "thread_extent", count, body)):
        yield axis.var


def barrier(f: Function) -> None:
    f.add(tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")))


@contextmanager
def shared_out(
    f: Function,
    count: int,
    member: Expr,
    members: int = THREADS,
    kind: Literal["serial", "unrolled"] = "serial",
) -> Iterator[tuple[Expr, Expr]]:
    """Deal a range out among threads. Yield the turn, and this member's place in the range."""
    with f.loop(math.ceil(count / members), kind) as turn:
        place = f.bind(turn * members + member)
        with f.when(count % members == 0 or place < count):
            yield turn, place


def power_of_two(least: float) -> int:
    return 1 << max(math.ceil(least) - 1, 0).bit_length()


@dataclass(frozen=True)
class Team:
    """Threads that reduce one range together. Their numbers lie `stride` apart."""

    f: Function
    length: int
    thread: Expr
    members: int
    stride: int

    @property
    def member(self) -> Expr:
        return self.thread // self.stride % self.members

    @contextmanager
    def places(self, count: int) -> Iterator[Expr]:
        with shared_out(self.f, count, self.member, self.members) as (_, place):
            yield place

    def kept(self, term: Term) -> Term:
        return term

    def reduced(self, kind: str, term: Term) -> Expr:
        f, (combine, neutral) = self.f, REDUCTIONS[kind]
        own = f.allocate(1, "float32", "total")
        f.store(own, 0, real(neutral))
        with self.places(self.length) as place:
            value = term(place)
            f.store(own, 0, combine(load(own, 0), value))
        if self.members == 1:
            return load(own, 0)
        totals, thread, half = (
            f.allocate(THREADS, "float32", "totals", "shared"),
            self.thread,
            self.members,
        )
        f.store(totals, thread, load(own, 0))
        barrier(f)
        while half := half // 2:
            with f.when(self.member < half):
                other = load(totals, thread + half * self.stride)
                f.store(totals, thread, combine(load(totals, thread), other))
            barrier(f)
        return f.bind(load(totals, thread - self.member * self.stride))
