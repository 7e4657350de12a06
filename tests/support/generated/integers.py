"""Steps that read an integer input: token ids, lengths and flags."""

import numpy as np
from onnx import TensorProto

from generated.draft import Draft, Tensor, require


def looked_up(d: Draft, like: Tensor) -> tuple[str, str]:
    """The embeddings of new token ids, in the shape of `like`, and their table."""
    require(like.rank > 1 and like.rank - 1 not in like.dynamic)
    rows = d.pick(5, 40, 40, 300)
    values = range(-rows if d.chance(0.1) else 0, rows)
    ids = d.input(like.shape[:-1], like.dynamic, values, d.pick(np.int64, np.int64, np.int32))
    table = d.weight(rows, like.shape[-1], scale=like.rms)
    return d.op("Gather", table, ids), table


def embedding(d: Draft, x: Tensor) -> str:
    return d.op("Add", x.name, looked_up(d, x)[0])


def tied_embedding(d: Draft, x: Tensor) -> str:
    rows, table = looked_up(d, x)
    return d.op("MatMul", d.op("Tanh", d.op("Add", x.name, rows)), d.op("Transpose", table))


def mask_by_length(d: Draft, x: Tensor) -> str:
    require(x.rank > 1 and x.shape[1] > 1)
    ones = [1] * (x.rank - 2)
    lengths = d.input(x.shape[:1], x.dynamic & {0}, range(1, x.shape[1] + 1))
    zero, one = d.constant(0, np.int64), d.constant(1, np.int64)
    steps = d.op("Range", zero, d.op("Gather", d.op("Shape", x.name), one), one)
    mask = d.op(
        "Less",
        d.op("Reshape", steps, d.integers(-1, *ones)),
        d.op("Reshape", lengths, d.integers(-1, 1, *ones)),
    )
    if d.chance(0.5):
        return d.op("Where", mask, x.name, d.constant(0))
    return d.op("Mul", x.name, d.op("Cast", mask, to=TensorProto.FLOAT))


def flag(d: Draft) -> str:
    """A new input that is true for about half of the samples."""
    shape = d.pick((), (1,))
    if d.chance(0.4):
        return d.input(shape, values=range(2), dtype=np.bool_)
    rate = d.input(shape, values=range(8000, 16001, 8000))
    return d.op("Equal", rate, d.constant(16000, np.int64))


def switch_by_flag(d: Draft, x: Tensor) -> str:
    return d.op("Where", flag(d), x.name, d.op(d.pick("Neg", "Relu"), x.name))


INTEGERS = (embedding, embedding, tied_embedding, mask_by_length, switch_by_flag)
