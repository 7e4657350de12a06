"""convert_nchw_to_nhwc."""

import numpy as np
import pytest

from converters import (
    dims,
    exact,
    f32,
    i8,
)
from graphs import build, normal, weight
from quantline.errors import QuantlineError
from quantline.tools.convert_nchw_to_nhwc import convert_nchw_to_nhwc as to_nhwc


def test_nhwc_keeps_names_symbols_and_values(convert):
    model = build(
        """(float[N, C, H, W] x, float[2] other) => (float[N, 5, H, W] y, float[N, 5, H, W] z,
            float[N, C, H, W] copy, float[2] same) {
            y = Conv(x, w)  z = Relu(y)  copy = Neg(x)  same = Neg(other)
        }""",
        w=weight(5, 3, 1, 1),
    )
    new, _ = convert(to_nhwc, model)
    assert [v.name for v in new.graph.output] == ["y", "z", "copy", "same"]
    assert (new.graph.input[0].name, dims(new.graph.input[0])) == ("x", ["N", "H", "W", "C"])
    assert dims(new.graph.output[0]) == ["N", "H", "W", 5]
    x, other = normal(2, 3, 6, 7), normal(2)
    actual = exact(new, {"x": np.moveaxis(x, 1, -1), "other": other})
    for got, wanted in zip(actual, exact(model, {"x": x, "other": other}), strict=True):
        np.testing.assert_array_equal(got, np.moveaxis(wanted, 1, -1) if got.ndim == 4 else wanted)
    with pytest.raises(QuantlineError, match="already NHWC"):
        convert(to_nhwc, new)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[1, 8, 8, 3] x) => (float[1, 8, 8, 3] y) { y = Relu(x) }", "already NHWC"),
        (
            """(float[1, 3, 3, 3] x) => (float[1, 3, 1, 1] y) { a = Neg(x)
            b = Transpose<perm = [0, 3, 1, 2]>(a)  c = MaxPool<kernel_shape = [1, 3]>(b)
            d = ReduceMax<axes = [1]>(c)  y = Transpose<perm = [0, 2, 3, 1]>(d) }""",
            "already NHWC",
        ),
        ("(float[1, 8] x) => (float[1, 8] y) { y = Relu(x) }", "four axes"),
    ],
)
def test_nhwc_refuses_other_layouts(convert, output, text, message):
    with pytest.raises(QuantlineError, match=message):
        convert(to_nhwc, build(text))
    assert not output.exists()


def test_nhwc_trusts_the_graph_over_the_shape(convert):
    text = "(float[1, 8, 6, 3] x) => (float[1, 2, 6, 3] y) { y = Conv(x, w) }"
    new, _ = convert(to_nhwc, build(text, w=weight(2, 8, 1, 1)))
    assert (dims(new.graph.input[0]), dims(new.graph.output[0])) == ([1, 6, 3, 8], [1, 6, 3, 2])


def test_nhwc_reaches_branches_and_repeats_a_final_pair(convert):
    model = build(
        """(float[1, 3, 5, 6] x, bool c) => (float[1, 3, 5, 6] y) {
            chosen = If(c) <then_branch = a () => (float[1, 3, 5, 6] p) { p = Relu(x) },
                            else_branch = b () => (float[1, 3, 5, 6] n) { n = Neg(x) }>
            q = QuantizeLinear(chosen, s, z)
            y = DequantizeLinear(q, s, z)
        }""",
        s=f32([0.1, 0.02, 0.05]),
        z=i8([0, 3, -4]),
    )
    new, _ = convert(to_nhwc, model)
    last = [node.op_type for node in new.graph.node[-3:]]
    assert last == ["Transpose", "QuantizeLinear", "DequantizeLinear"]
    x, c = normal(1, 3, 5, 6), np.array(False)
    (actual,) = exact(new, {"x": np.moveaxis(x, 1, -1), "c": c})
    np.testing.assert_array_equal(np.moveaxis(actual, -1, 1), exact(model, {"x": x, "c": c})[0])
