"""The innermost step of a product: a warp adds 8 words of depth to tiles of 16 × 8 sums.

A word is 32 bits, so it holds four 8-bit values, two float16 or one float32. Counted in words, the
operands of `mma` lie alike for int8 and float16. The thread 4g + t of a warp holds the sums of
rows g and g + 8 and of outputs 2t and 2t + 1, with or without tensor cores.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import tirx
from tvm.backend.cuda.op import cuda_func_call

from quantline.runtime.compilers.tvm.tir import Buffer, Expr, Function, cast, load, reinterpret

ROWS, OUTPUTS, WORDS = 16, 8, 8
_FIRST_WITH_MMA = 80  # the shapes m16n8k32 and m16n8k16 came with Ampere
_PTX_TYPES = {"int8": "s8", "uint8": "u8", "float16": "f16"}
_MMA = """
__forceinline__ __device__ void {name}({sum}* d, {parameters}) {{
  asm("mma.sync.aligned.{instruction} "
      "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
      : "+{kind}"(d[0]), "+{kind}"(d[1]), "+{kind}"(d[2]), "+{kind}"(d[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}}
"""
_DP4A = """
__forceinline__ __device__ int {name}(int a, int b, int sum) {{
  asm("dp4a.{a_type}.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}}
"""
Words = Callable[[Expr, Expr], Expr]  # from a row or an output of the warp's tile, and a word


@dataclass(frozen=True)
class Step:
    dtype: str  # of the rows' values
    has_mma: bool

    @classmethod
    def on(cls, arch: str, dtype: str) -> "Step":
        """float32 stays off the tensor cores, which would round it to 10 bits."""
        version = int(arch.removeprefix("sm_").rstrip("af"))
        return cls(dtype, version >= _FIRST_WITH_MMA and dtype in _PTX_TYPES)

    @property
    def per_word(self) -> int:
        return 4 // np.dtype(self.dtype).itemsize

    @property
    def sum_type(self) -> str:
        return "int32" if self.per_word == 4 else "float32"

    def write(
        self, f: Function, sums: Buffer, tiles: tuple[int, int], lane: Expr, a: Words, b: Words
    ) -> None:
        """`sums` has four for each of the tiles, which count [down, across]."""
        g, t = lane // 4, lane % 4
        if self.has_mma:
            with f.loop(tiles[0], "unrolled") as down, f.loop(tiles[1], "unrolled") as across:
                row, output = down * ROWS + g, across * OUTPUTS + g
                rows = [a(row + lower, t + later) for later in (0, 4) for lower in (0, 8)]
                first = tirx.address_of(load(sums, (down * tiles[1] + across) * 4))
                f.add(tirx.Evaluate(self._mma(first, *rows, b(output, t), b(output, t + 4))))
            return
        with f.loop(WORDS, "unrolled") as word, f.loop(tiles[0] * tiles[1] * 4, "unrolled") as n:
            row, output = place_of_sum(n, tiles[1], lane)
            f.store(sums, n, self.added(load(sums, n), a(row, word), b(output, word)))

    def added(self, total: Expr, a: Expr, b: Expr) -> Expr:
        """Add the products of two words' values."""
        if self.dtype == "float32":
            return reinterpret(a, "float32") * reinterpret(b, "float32") + total
        if self.dtype == "float16":
            for shift in (0, 16):
                x, y = (reinterpret(cast(word >> shift, "uint16"), "float16") for word in (a, b))
                total = cast(x, "float32") * cast(y, "float32") + total
            return total
        name, a_type = f"dp4a_{self.dtype}", f"{_PTX_TYPES[self.dtype][0]}32"
        source = _DP4A.format(name=name, a_type=a_type)
        return cuda_func_call(name, a, b, total, source_code=source, return_type="int32")

    def _mma(self, *operands: Expr) -> Expr:
        name, own = f"mma_{self.dtype}", _PTX_TYPES[self.dtype]
        types = f"s32.{own}.s8.s32" if self.sum_type == "int32" else "f32.f16.f16.f32"
        source = _MMA.format(
            name=name,
            sum=self.sum_type.removesuffix("32"),
            kind="r" if self.sum_type == "int32" else "f",
            parameters=", ".join(f"int {x}" for x in ("a0", "a1", "a2", "a3", "b0", "b1")),
            instruction=f"m16n8k{WORDS * self.per_word}.row.col.{types}",
        )
        return cuda_func_call(name, *operands, source_code=source)


def place_of_sum(number: Expr, across: int, lane: Expr) -> tuple[Expr, Expr]:
    """Return the row and the output, within a warp's tile, of one of a thread's sums."""
    tile = number // 4
    row = tile // across * ROWS + number % 4 // 2 * 8 + lane // 4
    return row, tile % across * OUTPUTS + lane % 4 * 2 + number % 2
