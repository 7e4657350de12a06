"""Attention and MultiHeadAttention, as projections, two products and a Softmax, and rotations."""

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import made_by
from quantline.prepare.unfusing.parts import NoStandardForm, Parts, Results, UnknownShape
from quantline.signature import Array

_HEADS_FIRST = [0, 2, 1, 3]
_INT64, _FLOAT = ir.DataType.INT64, ir.DataType.FLOAT


def attention(f: Parts) -> Results:
    if f.setting("do_rotary"):
        raise NoStandardForm("it rotates its queries and keys")
    if f.setting("past_present_share_buffer"):
        raise NoStandardForm("it updates its past in place")
    weight, heads = f.weight(1), f.setting("num_heads")
    sizes = f.setting("qkv_hidden_sizes") or [weight.shape[1] // 3] * 3
    ends = np.cumsum(sizes[:2])
    biases = [None] * 3 if f.input(2) is None else np.split(f.weight(2), ends)
    queries, keys, values = (
        _by_head(f, f.plus(f("MatMul", f.x, part), bias), part.shape[1] // heads)
        for part, bias in zip(np.split(weight, ends, axis=1), biases, strict=True)
    )
    pasts = [f.input(4) and f("Gather", f.input(4), f.integer(half)) for half in (0, 1)]
    queries, values = _heads_first(f, queries), _after(f, pasts[1], _heads_first(f, values))
    columns, keys = _as_columns(f, keys, pasts[0])
    size = sizes[0] // heads
    result = _attend(f, queries, columns, values, size, f.input(3), f.input(5), pasts[0])
    return [result, f("Concat", *(f.over("Unsqueeze", x, [0]) for x in (keys, values)), axis=0)]


def multi_head_attention(f: Parts) -> Results:
    query, key, value, bias, mask, score_bias, past_keys, past_values = map(f.input, range(8))
    if f.input(8) or f.input(9):
        raise NoStandardForm("it updates its past in place")
    if key is None or value is None:
        raise NoStandardForm("its queries, keys and values are packed")
    width, heads = f.shape_of(query)[-1], f.setting("num_heads")
    if not isinstance(width, int):
        raise UnknownShape("the size of its heads is unknown")
    if f.setting("unidirectional") and not _is_same(f.shape_of(query)[1], f.shape_of(key)[-2]):
        raise UnknownShape("it is causal, and may have other keys than queries")
    biases: list[Array | None] = [None] * 3
    if bias is not None:
        biases = [*np.split(f.weight(3), [width, 2 * width])]
    queries = _heads_first(f, _by_head(f, f.plus(query, biases[0]), width // heads))
    if len(f.shape_of(key)) == 4:  # projected earlier, bias and all
        if past_keys:
            raise NoStandardForm("it has both projected keys and past ones")
        columns, keys, values = f("Transpose", key, perm=[0, 1, 3, 2]), None, value
    else:
        keys = _by_head(f, f.plus(key, biases[1]), width // heads)
        columns, keys = _as_columns(f, keys, past_keys)
        values = _after(f, past_values, _heads_first(f, _by_head(f, f.plus(value, biases[2]), -1)))
    result = _attend(f, queries, columns, values, width // heads, mask, score_bias, past_keys)
    return [result, keys, keys and values]


def _by_head(f: Parts, x: ir.Value | None, head_size: int) -> ir.Value:
    return f("Reshape", x, f.ints([0, 0, f.setting("num_heads"), head_size]))


def _heads_first(f: Parts, x: ir.Value) -> ir.Value:
    return f("Transpose", x, perm=_HEADS_FIRST)


def _after(f: Parts, past: ir.Value | None, x: ir.Value) -> ir.Value:
    return x if past is None else f("Concat", past, x, axis=2)


def _as_columns(f: Parts, by_head: ir.Value, past: ir.Value | None) -> tuple[ir.Value, ir.Value]:
    """Return all keys as [batch, head, channel, token], and as [batch, head, token, channel]."""
    keys = _after(f, past, _heads_first(f, by_head))
    if past is None:
        return f("Transpose", by_head, perm=[0, 2, 3, 1]), keys
    return f("Transpose", keys, perm=[0, 1, 3, 2]), keys


def _attend(
    f: Parts,
    queries: ir.Value,
    columns: ir.Value,
    values: ir.Value,
    head_size: int,
    mask: ir.Value | None,
    score_bias: ir.Value | None,
    past: ir.Value | None,
) -> ir.Value:
    scores = f("Mul", f("MatMul", queries, columns), f.setting("scale") or head_size**-0.5)
    places, penalty = f.count(None, f.size(columns, 3)), None
    if mask is not None:
        blocked = f("Cast", _blocked(f, mask, places), to=_FLOAT)
        penalty = f("Mul", blocked, f.setting("mask_filter_value", -10000.0))
    if f.setting("unidirectional"):
        first = f.integer(0) if past is None else f.size(past, 2)
        own = f.over("Unsqueeze", f.count(first, f("Add", first, f.size(queries, 2))), [1])
        lowest = float(np.finfo(np.float32).min)
        penalty = f("Where", f("Greater", places, own), lowest, penalty or 0.0)
    shares = f("Softmax", f.plus(f.plus(scores, score_bias), penalty), axis=3)
    return f("Reshape", _heads_first(f, f("MatMul", shares, values)), f.ints([0, 0, -1]))


def _blocked(f: Parts, mask: ir.Value, places: ir.Value) -> ir.Value:
    """Return whether each key is masked, in a shape that fits [batch, head, query, key]."""
    rank = len(f.shape_of(mask))
    if rank in (2, 3):
        zeros = f("Less", mask, f.integer(1, np.int32))
        return f.over("Unsqueeze", zeros, [1, 2] if rank == 2 else [1])
    if rank != 1:
        raise NoStandardForm(f"its mask has {rank} axes")
    if not (made_by(mask, "ReduceSum") or _is_same(f.shape_of(mask)[0], f.shape_of(f.x)[0])):
        raise UnknownShape("its mask may hold the starts of the sequences as well as their ends")
    ends = f.over("Unsqueeze", f("Cast", mask, to=_INT64), [1, 2, 3])
    return f("Not", f("Less", places, ends))


def _is_same(size: int | ir.SymbolicDim, other: int | ir.SymbolicDim) -> bool:
    return size == other and (isinstance(size, int) or size.value is not None)


def rotary_embedding(f: Parts) -> Results:
    x, place_ids, *caches = f.node.inputs
    if f.setting("is_packed_batching") or f.setting("scale", 1) != 1:
        raise NoStandardForm("its batch is packed, or its positions are scaled")
    half, heads = f.shape_of(caches[0])[1], f.setting("num_heads")
    if not isinstance(half, int):
        raise UnknownShape("the size of its tables is unknown")
    is_flat, is_partial = len(f.shape_of(x)) == 3, bool(f.setting("rotary_embedding_dim"))
    if is_partial and f.setting("rotary_embedding_dim") != 2 * half:
        raise NoStandardForm("its tables are wider than the channels that it rotates")
    if len(f.shape_of(place_ids)) < 2:  # the first position alone
        offsets = f.count(None, f.size(x, 1 if is_flat else 2))
        place_ids = f.over("Unsqueeze", f("Add", offsets, place_ids), [0])
    cos, sin = (
        f.over("Unsqueeze", f("Gather", cache, place_ids), [2 if is_flat else 1])
        for cache in caches
    )
    if is_flat:
        x = f("Reshape", x, f.ints([0, 0, heads, -1] if heads else [0, 0, -1, 2 * half]))

    def channels(start: int, end: int, step: int = 1) -> ir.Value:
        return f("Slice", x, *(f.ints([n]) for n in (start, end, 3, step)))

    alternates = f.setting("interleaved")
    a = channels(0, 2 * half, 2) if alternates else channels(0, half)
    b = channels(1, 2 * half, 2) if alternates else channels(half, 2 * half)
    turned = [
        f("Sub", f("Mul", a, cos), f("Mul", b, sin)),
        f("Add", f("Mul", b, cos), f("Mul", a, sin)),
    ]
    if alternates:
        pairs = f("Concat", *(f.over("Unsqueeze", part, [4]) for part in turned), axis=4)
        turned = [f("Reshape", pairs, f.ints([0, 0, 0, -1]))]
    rest = [channels(2 * half, np.iinfo(np.int64).max)] if is_partial else []
    result = f("Concat", *turned, *rest, axis=3)
    return [f("Reshape", result, f.ints([0, 0, -1])) if is_flat else result]
