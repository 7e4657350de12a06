"""Writes one function of TVM's tensor IR, statement by statement. Its buffers are flat."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import onnx_ir as ir
from tvm import s_tir, tirx

from quantline.runtime.compilers.tvm.lowering.operators import dtype_of, size_of
from quantline.signature import Array

Expr = Any  # an expression of TVM's, or a Python number
Buffer = Any
Argument = ir.Value | Array
WRITTEN_OUT = "quantline.written_out"  # marks our functions
_NOT_ON_THE_HEAP = {"disable_lower_builtin": tirx.const(True, "bool")}
_OPAQUE = 8  # as a pattern for fusion, it makes TVM leave the function alone


class Function:
    """`arguments` collects what the function reads. Its last parameter is the result."""

    def __init__(self, result: ir.Value) -> None:
        self.arguments: list[Argument] = []
        self.result = tirx.decl_buffer(
            (size_of(result),), dtype_name(result), "result", layout=None
        )
        self._parameters: list[Buffer] = []
        self._blocks: list[list[Any]] = [[]]

    def argument(self, source: Argument) -> Buffer:
        for known, buffer in zip(self.arguments, self._parameters, strict=True):
            if known is source:
                return buffer
        is_value = isinstance(source, ir.Value)
        size = size_of(source) if isinstance(source, ir.Value) else source.size
        dtype = dtype_name(source) if isinstance(source, ir.Value) else source.dtype.name
        name = f"{'tensor' if is_value else 'constant'}{len(self.arguments)}"
        self.arguments.append(source)
        self._parameters.append(tirx.decl_buffer((size,), dtype, name, layout=None))
        return self._parameters[-1]

    def allocate(self, size: int, dtype: str, name: str, scope: str = "local") -> Buffer:
        """Reserve a buffer until the block ends. In the scope `global` it is not on the stack."""
        buffer = tirx.decl_buffer((size,), dtype, name, scope=scope, layout=None)
        self.add(tirx.AllocBuffer(buffer, {} if scope == "global" else _NOT_ON_THE_HEAP))
        return buffer

    def add(self, statement: Any) -> None:
        self._blocks[-1].append(statement)

    def bind(self, value: Expr, name: str = "value") -> Expr:
        """Compute a value once, for use until the block ends."""
        if isinstance(value, int | float | tirx.Var | tirx.IntImm | tirx.FloatImm):
            return value
        if "float" in type_name(value):  # the simplifier would copy a variable's value to each use
            register = self.allocate(1, type_name(value), name)
            self.store(register, 0, value)
            return load(register, 0)
        variable = tirx.Var(name, type_name(value))
        self.add(tirx.Bind(variable, value))
        return variable

    def store(self, buffer: Buffer, start: Expr, value: Expr) -> None:
        """Store at a vector of places or, from one place on, a vector's lanes side by side."""
        places = _ramp(start, 1)
        if lanes_of(places) == 1:
            places = _ramp(start, lanes_of(value) // lanes_of(buffer))
        elif lanes_of(value) == 1:
            value = tirx.Broadcast(value, lanes_of(places))
        self.add(tirx.BufferStore(buffer, value, [places]))

    @contextmanager
    def block(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        self._blocks.append([])
        yield
        body = _sequence(self._blocks.pop())
        self.add(wrap(body))

    @contextmanager
    def loop(
        self, count: Expr, kind: Literal["serial", "parallel", "vectorized", "unrolled"] = "serial"
    ) -> Iterator[Expr]:
        if isinstance(count, int) and count == 1:
            yield 0
            return
        if kind == "vectorized":  # TVM's own pass cannot vectorize rounding
            yield tirx.Ramp(0, 1, count)
            return
        index, loop_kind = tirx.Var("i", "int32"), tirx.ForKind[kind.upper()]
        with self.block(lambda body: tirx.For(index, 0, count, loop_kind, body)):
            yield index

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.block(lambda body: tirx.IfThenElse(tirx.convert(condition), body, None)):
            yield

    def finish(self) -> Any:
        attributes = {"s_tir": True, "tirx.noalias": True, "tirx.is_scheduled": True}
        root = s_tir.SBlock([], [], [], "root", _sequence(self._blocks[0]))  # Relax expects one
        body = s_tir.SBlockRealize([], True, root)
        function = tirx.PrimFunc([*self._parameters, self.result], body)
        return function.with_attr({**attributes, "op_pattern": _OPAQUE, WRITTEN_OUT: True})


def _sequence(statements: list[Any]) -> Any:
    return tirx.SeqStmt(statements) if len(statements) > 1 else (*statements, tirx.Evaluate(0))[0]


def _ramp(start: Expr, lanes: int) -> Expr:
    start = tirx.const(start, "int32") if isinstance(start, int) else start
    return tirx.Ramp(start, 1, lanes) if lanes > 1 else start


def dtype_name(value: ir.Value) -> str:
    return str(dtype_of(value).numpy().name)


def type_name(value: Expr) -> str:
    """Return the type of an expression or of a buffer's elements, as in float32x8."""
    return str(value.ty.dtype)


def lanes_of(value: Expr) -> int:
    return int(type_name(value).partition("x")[2] or 1)


def vector_type(dtype: str, lanes: int) -> str:
    return f"{dtype}x{lanes}" if lanes > 1 else dtype


def load(buffer: Buffer, start: Expr, lanes: int = 1) -> Expr:
    return tirx.BufferLoad(buffer, [_ramp(start, lanes)])


def cast(value: Expr, dtype: str) -> Expr:
    """Convert each lane. A float that becomes an integer must be a whole number in its range."""
    source, target = type_name(value), vector_type(dtype, lanes_of(value))
    if source == target:
        return value
    if ("float" in source) != ("float" in target) and not source.startswith("int32"):
        value = tirx.Cast(vector_type("int32", lanes_of(value)), value)
    return value if type_name(value) == target else tirx.Cast(target, value)


def reinterpret(value: Expr, dtype: str) -> Expr:
    """Read each lane's bits as another type of the same size."""
    return tirx.reinterpret(vector_type(dtype, lanes_of(value)), value)


def filled(value: Expr, dtype: str, lanes: int = 1) -> Expr:
    value = tirx.const(value, dtype) if isinstance(value, int | float) else value
    return tirx.Broadcast(value, lanes) if lanes > 1 else value


def least(a: Expr, b: Expr) -> Expr:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.min(a, b)


def greatest(a: Expr, b: Expr) -> Expr:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.max(a, b)


def flat_index(index: Sequence[Expr], shape: Sequence[int]) -> Expr:
    return sum(place * math.prod(shape[axis + 1 :]) for axis, place in enumerate(index))


def unravel(flat: Expr, shape: Sequence[int]) -> list[Expr]:
    index = []
    for axis, size in enumerate(shape):
        place = flat // math.prod(shape[axis + 1 :])
        index.append(0 if size == 1 else place % size if math.prod(shape[:axis]) > 1 else place)
    return index
