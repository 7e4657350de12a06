"""The innermost step of a product: a few values of each row, times a vector of outputs' weights."""

from collections.abc import Sequence

import numpy as np
from tvm import tirx

from quantline.runtime.compilers.tvm.tir import (
    Buffer,
    Expr,
    Function,
    cast,
    filled,
    lanes_of,
    load,
    vector_type,
)
from quantline.signature import Array

_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20  # of Linux's getauxval


def _intrinsic(name: str, dtype: str, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype, f"llvm.{name}", *operands)


class Dot:
    """Float products, and what all kinds share."""

    depth = 1  # the values of a row that one step takes
    row_type, weight_type, sum_type = "float32", "float32", "float32"
    cycles = 1.0  # of a step for one vector of sums, relative to a float's
    spare_registers = 1

    def __init__(self, lanes: int) -> None:
        self.lanes, self.sums = lanes, vector_type(self.sum_type, lanes)

    def offset(self, stored: str, zero_point: int) -> int:
        """Return what is added to the input's integers to make them the rows' type."""
        return 0

    def arranged(self, weights: Array) -> Array:
        """Order [..., lanes, depth] as one step reads it."""
        return weights

    def column_terms(self, weights: Array) -> Array:
        """Return what the steps add to each output's sum in excess, from [..., steps, depth]."""
        return np.zeros(weights.shape[:-2], np.int64)

    def row(self, rows: Buffer, start: Expr) -> list[Expr]:
        return [filled(load(rows, start), self.row_type, self.lanes)]

    def column(self, weights: Buffer, start: Expr) -> list[Expr]:
        return [cast(load(weights, start, self.lanes * self.depth), self.weight_type)]

    def step(self, sums: Expr, row: Sequence[Expr], column: Sequence[Expr]) -> Expr:
        return row[0] * column[0] + sums

    def variants(self, f: Function) -> list[tuple[Expr, "Dot"]]:
        """Return the forms of the step that the library holds, each with when it is taken."""
        return [(True, self)]

    def _repeated_word(self, rows: Buffer, start: Expr, count: int) -> Expr:
        word = tirx.reinterpret("int32", load(rows, start, count))
        dtype = vector_type(self.row_type, count * self.lanes)
        return tirx.reinterpret(dtype, filled(word, "int32", self.lanes))


class _ByteDot(Dot):
    depth, weight_type, sum_type = 4, "int8", "int32"

    def offset(self, stored: str, zero_point: int) -> int:
        return int(np.iinfo(self.row_type).min) - int(np.iinfo(stored).min)

    def row(self, rows: Buffer, start: Expr) -> list[Expr]:
        return [self._repeated_word(rows, start, 4)]


class Vpdpbusd(_ByteDot):
    """VNNI: four uint8 × int8 products into each sum, without saturation."""

    row_type = "uint8"

    def step(self, sums: Expr, row: Sequence[Expr], column: Sequence[Expr]) -> Expr:
        return _intrinsic(f"x86.avx512.vpdpbusd.{32 * self.lanes}", self.sums, sums, *row, *column)


class Pmaddubsw(_ByteDot):
    """x86 without VNNI: pairs of uint8 × int8 products into 16 bits, then pairs of those."""

    row_type, cycles, spare_registers = "uint8", 2.0, 3

    @staticmethod
    def is_exact(weights: Array) -> bool:
        """Tell whether no input can saturate a pair of [..., depth]. 7-bit weights never do."""
        pairs = weights.reshape(-1, 2).astype(np.int16)
        return bool(max(pairs.clip(0).sum(1).max(), (-pairs).clip(0).sum(1).max()) * 255 < 2**15)

    def step(self, sums: Expr, row: Sequence[Expr], column: Sequence[Expr]) -> Expr:
        name = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
        words = 2 * self.lanes
        pairs = _intrinsic(f"x86.{name[self.lanes]}", f"int16x{words}", *row, *column)
        return sums + _pmaddwd(pairs, filled(1, "int16", words))


def _pmaddwd(a: Expr, b: Expr) -> Expr:
    names = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
    return _intrinsic(f"x86.{names[(lanes := lanes_of(a) // 2)]}", f"int32x{lanes}", a, b)


class Sdot(_ByteDot):
    row_type = "int8"

    def step(self, sums: Expr, row: Sequence[Expr], column: Sequence[Expr]) -> Expr:
        return _intrinsic("aarch64.neon.sdot", self.sums, sums, *column, *row)


class Smull(Sdot):
    """The sums of `sdot`, for an Arm CPU from before it: widen, then add neighbours twice."""

    cycles, spare_registers = 6.0, 3

    def step(self, sums: Expr, row: Sequence[Expr], column: Sequence[Expr]) -> Expr:
        products = cast(row[0], "int16") * cast(column[0], "int16")
        pairs = [
            _intrinsic("aarch64.neon.saddlp", self.sums, tirx.Shuffle([products], [*half]))
            for half in (range(8), range(8, 16))
        ]
        return sums + _intrinsic("aarch64.neon.addp", self.sums, *pairs)


class SdotIfPresent(Sdot):
    spare_registers = Smull.spare_registers

    def variants(self, f: Function) -> list[tuple[Expr, Dot]]:
        features = tirx.call_extern("int64", "getauxval", tirx.const(_AT_HWCAP, "int64"))
        bit = f.bind(features & tirx.const(_HWCAP_ASIMDDP, "int64"))
        return [(bit != 0, self), (bit == 0, Smull(self.lanes))]


class Pmaddwd(Dot):
    """x86 without VNNI, in 16 bits, for any weights.

    It is Winograd's inner product of 1968: a₀b₀ + a₁b₁ = (a₀ + b₁)(a₁ + b₀) − a₀a₁ − b₀b₁. That
    halves the multiplications, for which some CPUs have only one unit. The last two terms
    are summed once for each row and once for each output. Each letter stands for two values here.
    """

    depth, row_type, weight_type, sum_type = 4, "int16", "int16", "int32"
    cycles, spare_registers = 2.7, 2

    def offset(self, stored: str, zero_point: int) -> int:
        return -zero_point

    def arranged(self, weights: Array) -> Array:
        return np.stack([weights[..., 2:], weights[..., :2]], -3)

    def column_terms(self, weights: Array) -> Array:
        wide = weights.astype(np.int32)
        return np.asarray((wide[..., :2] * wide[..., 2:]).sum((-2, -1), np.int64))

    def row(self, rows: Buffer, start: Expr) -> list[Expr]:
        return [self._repeated_word(rows, start + half, 2) for half in (0, 2)]

    def column(self, weights: Buffer, start: Expr) -> list[Expr]:
        width = 2 * self.lanes
        return [cast(load(weights, start + half * width, width), "int16") for half in (0, 1)]

    def step(self, sums: Expr, row: Sequence[Expr], column: Sequence[Expr]) -> Expr:
        return sums + _pmaddwd(row[0] + column[0], row[1] + column[1])

    def row_terms(self, rows: Buffer, start: Expr) -> Expr:
        """Return a₀a₁ of the next lanes / 2 steps, in the even lanes."""
        return _pmaddwd(*(load(rows, start + half, 2 * self.lanes) for half in (0, 2)))


INTEGER_DOTS: dict[str, type[Dot]] = {
    "vpdpbusd": Vpdpbusd,
    "pmaddubsw": Pmaddubsw,
    "pmaddwd": Pmaddwd,
    "sdot": Sdot,
    "smull": Smull,
    "sdot-if-present": SdotIfPresent,
}
