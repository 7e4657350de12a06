"""Scales, zero points and rounding, against onnx's reference."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from graphs import build
from quantline.quantize.grid import dequantize, quantize, tensor_plan
from quantline.targets.schema import Activations

UINT8 = Activations(dtype="uint8", symmetric=False)


@given(st.floats(-100, 0), st.floats(0.01, 100))
def test_rounding_matches_the_onnx_reference(low, high):
    tensor = tensor_plan(low, high, UINT8)
    values = np.linspace(low - 1, high + 1, 500, dtype=np.float32)
    model = build(
        "(float[500] x) => (uint8[500] y) { y = QuantizeLinear(x, s, z) }",
        opset=19,
        s=tensor.scale,
        z=np.uint8(tensor.zero_point),
    )
    integers = quantize(values, tensor)
    np.testing.assert_array_equal(integers, ReferenceEvaluator(model).run(None, {"x": values})[0])
    inside = (low <= values) & (values <= high)
    assert (np.abs(dequantize(integers, tensor) - values)[inside] <= 0.501 * tensor.scale).all()
