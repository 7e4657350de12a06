"""Layer and RMS norms, alone or with the sum or the embeddings in front of them.

They are spelled as exporters spell them, so that the clean-up and the runtimes know them again.
"""

import numpy as np
import onnx_ir as ir

from quantline.prepare.unfusing.parts import Parts, Results

_INT32 = ir.DataType.INT32


def layer_norm(f: Parts) -> Results:
    mean = f.mean(f.x, axes := _axes(f))
    scaled, root = _scaled(f, f("Sub", f.x, mean), f.input(1), axes, 1e-5)
    return [f.plus(scaled, f.input(2)), mean, f("Reciprocal", root)]


def rms_norm(f: Parts) -> Results:
    scaled, root = _scaled(f, f.x, f.input(1), _axes(f), 1e-5)
    return [scaled, f("Reciprocal", root)]


def skip_layer_norm(f: Parts) -> Results:
    total = f("Add", f.plus(f.x, f.input(4)), f.input(1))  # the bias stays next to its MatMul
    return [_normalized(f, total, f.input(2), f.input(3)), None, None, total]


def skip_rms_norm(f: Parts) -> Results:
    total = f("Add", f.plus(f.x, f.input(3)), f.input(1))
    return [_scaled(f, total, f.input(2), [-1], 1e-12)[0], None, None, total]


def embed_layer_norm(f: Parts) -> Results:
    ids, segment_ids, words, places, segments, gamma, beta, mask, place_ids = map(f.input, range(9))
    total = f("Gather", words, ids)
    if segment_ids is not None:
        total = f("Add", total, f("Gather", segments, segment_ids))
    total = f("Add", total, f("Gather", places, place_ids or f.count(None, f.size(ids, 1))))
    if mask is None:
        mask = f("Sub", ids, ids)
    kept = f("Cast", f("Equal", mask, f.integer(1, np.int32)), to=_INT32)
    lengths = f.over("ReduceSum", kept, [1], keepdims=0)
    return [_normalized(f, total, gamma, beta), lengths, total]


def _axes(f: Parts) -> list[int]:
    axis = f.setting("axis", -1)
    return list(range(axis if axis < 0 else axis - len(f.shape_of(f.x)), 0))


def _normalized(
    f: Parts, x: ir.Value, gamma: ir.Value | None, beta: ir.Value | None
) -> ir.Value | None:
    return f.plus(_scaled(f, f("Sub", x, f.mean(x, [-1])), gamma, [-1], 1e-12)[0], beta)


def _scaled(
    f: Parts, x: ir.Value | None, gamma: ir.Value | None, axes: list[int], epsilon: float
) -> tuple[ir.Value, ir.Value]:
    """Return γ · x over its root mean square, and that root."""
    root = f("Sqrt", f("Add", f.mean(f("Pow", x, 2), axes), f.setting("epsilon", epsilon)))
    return f("Mul", f("Div", x, root), gamma), root
