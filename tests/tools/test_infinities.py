"""replace_inf_weights."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from converters import (
    IMAGE,
    INF,
    exact,
    f32,
)
from graphs import build, residual_net, stored
from quantline.errors import QuantlineError
from quantline.tools.replace_inf_weights import replace_inf_weights


def test_every_infinity_is_replaced(convert):
    model = build(
        """(bool c) => (float[3] joined, float[2] listed, float[1] filled, float[1] chosen,
            float[1] called) {
            joined = Add(first, second)
            listed = Constant<value_floats = [inf, 2.0]>()
            filled = ConstantOfShape<value = float[1] {-inf}>(size)
            chosen = If(c) <then_branch = a () => (float[1] p) <float[1] own = {inf}> {
                    p = Neg(own) },
                else_branch = b () => (float[1] n) { n = Neg(filled) }>
            called = local.Floor()
        }
        <domain: "local", opset_import: ["" : 17]>
        Floor () => (r) { r = Constant<value = float[1] {-inf}>() }""",
        first=f32([INF, -INF, 1]),
        second=f32([0, 0, INF]),
        size=np.array([1]),
    )
    model.opset_import.append(helper.make_opsetid("local", 1))
    new, result = convert(replace_inf_weights, model)
    values = [array.tolist() for array in exact(new, {"c": np.array(True)})]
    assert values == [[1e4, -1e4, 10001], [1e4, 2], [-1e4], [-1e4], [-1e4]]
    assert not result.drift and "joined is finite" in " ".join(result.changes)


@pytest.mark.parametrize(
    ("dtype", "wanted"), [(np.float16, 65504), (ml_dtypes.bfloat16, 2**20), (np.float64, 2**20)]
)
def test_the_replacement_fits_the_type(convert, dtype, wanted):
    model = build("() => (float[2] y) { y = Cast<to = 1>(w) }", w=np.array([-INF, 1], dtype))
    new, result = convert(replace_inf_weights, model, 2.0**20)
    assert exact(new, {})[0].tolist() == [-wanted, 1]
    assert any("ends at" in note for note in result.notes) == (dtype is np.float16)


def test_nan_is_reported_or_replaced(convert):
    model = build("(float[3] x) => (float[3] y) { y = Add(x, w) }", w=f32([np.nan, INF, 1e9]))
    new, result = convert(replace_inf_weights, model)
    np.testing.assert_array_equal(stored(new)["w"], [np.nan, 1e4, 1e9])
    assert "exceed" in result.notes[0] and "1 NaN" in result.notes[1]
    new, _ = convert(replace_inf_weights, model, replace_nan_value=0)
    assert stored(new)["w"].tolist() == [0, 1e4, 1e9]


def test_a_finite_model_is_copied(convert):
    new, result = convert(replace_inf_weights, residual_net())
    assert result.changes[0].startswith("Nothing")
    np.testing.assert_array_equal(exact(new, IMAGE), exact(residual_net(), IMAGE))


@pytest.mark.parametrize("value", [0, -1, INF, np.nan])
def test_a_bad_replacement_is_refused(convert, value):
    with pytest.raises(QuantlineError, match="finite number above 0"):
        convert(replace_inf_weights, residual_net(), value)
