"""Rounding to bfloat16 and BFP16, against ml_dtypes and worked examples."""

import math
from functools import cache

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from converters import BFLOAT16_FORMATS
from graphs import build, normal, operators, reference, residual_net, run, sqnr, stored, weight
from quantline.export import float_functions as functions
from quantline.export.float_simulation import round_to_bfloat16
from quantline.tools.convert_fp32_to_bf16 import convert_fp32_to_bf16
from quantline.tools.convert_fp32_to_bfp16 import convert_fp32_to_bfp16


def as_bits(array):
    return np.where(np.isnan(array), np.float32("nan"), array).view(np.uint32)


@cache
def bfloat16_session(form):
    model = ir.from_proto(build("(float[N] x) => (float[N] y) { y = Neg(x) }"))
    round_to_bfloat16(model, form)
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())


@pytest.mark.parametrize("form", BFLOAT16_FORMATS[:4])
@given(arrays.arrays(np.uint32, 64), st.sampled_from([None, 0x7FFF, 0x8000, 0x8001]))
def test_bfloat16_is_that_of_ml_dtypes_bit_for_bit(form, bits, low_half):
    x = (bits if low_half is None else bits & 0xFFFF0000 | low_half).view(np.float32)
    with np.errstate(all="ignore"):
        expected = -x.astype(ml_dtypes.bfloat16).astype(np.float32)
    (y,) = bfloat16_session(form).run(None, {"x": x})
    np.testing.assert_array_equal(as_bits(y), as_bits(expected))


@pytest.mark.parametrize("form", BFLOAT16_FORMATS)
def test_bfloat16_constants_round_to_even(convert, form):
    constants = np.float32([1.00390625, 1.01171875, 65504])
    model = build("(float[3] x) => (float[3] y) { y = Mul(x, c) }", c=constants)
    result, _ = convert(convert_fp32_to_bf16, model, form)
    (y,) = (reference if form == "bf16" else run)(result, {"x": np.ones(3, np.float32)})
    assert y.tolist() == [1, 1.015625, 65536]


def test_each_bfloat16_format_has_its_own_graph(convert):
    graphs = {
        form: convert(convert_fp32_to_bf16, residual_net(), form)[0] for form in BFLOAT16_FORMATS
    }
    counts = {form: operators(model) for form, model in graphs.items()}
    pairs = counts["vitisqdq"]["VitisQuantizeLinear"]
    assert (
        pairs
        == counts["vitisqdq"]["VitisDequantizeLinear"]
        == counts["customqdq"]["ExtendedQuantizeLinear"]
    )
    assert pairs == 9 + 7  # activations, but for the two before a Relu; weights and biases
    assert [counts[form]["Cast"] for form in ("with_cast", "simulate_bf16", "bf16")] == [
        2 * pairs,
        2,
        2,
    ]
    assert {n.domain for n in graphs["vitisqdq"].graph.node} == {"", "com.vai.quantize"}
    assert "w2_bf16" in stored(graphs["simulate_bf16"])
    assert {a.dtype.name for a in stored(graphs["with_cast"]).values()} == {"float32"}
    assert {a.dtype.name for a in stored(graphs["bf16"]).values()} == {"bfloat16"}


@cache
def block_session(axis, opset):
    model = ir.from_proto(build("(float[] x) => (float[] y) { y = Identity(x) }", opset=opset))
    functions.add_bfp_function(model)
    (node,) = model.graph
    node.domain, node.op_type = functions.VITIS, functions.BFP_NAME
    node.attributes.update(
        {
            a.name: a
            for a in ir.convenience.convert_attributes({"axis": axis, **functions.BFP_ATTRIBUTES})
        }
    )
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())


def one_block(values):
    finite = [abs(value) for value in values if math.isfinite(value)]
    largest = max(finite, default=0)
    step = 2.0 ** ((math.frexp(largest)[1] - 1 if largest >= 2.0**-126 else -127) - 6)
    return [max(-127, min(127, round(v / step))) * step if math.isfinite(v) else v for v in values]


def in_blocks(x, axis):
    def along(row):
        return [
            v for start in range(0, len(row), 8) for v in one_block(row[start : start + 8].tolist())
        ]

    return x if x.size <= 1 else np.apply_along_axis(along, axis % x.ndim, x).astype(np.float32)


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (
            [1, 0.3, -0.7, 0.01, 0.0078125, 0.0234375, 1.999, -1.999],
            [1, 0.296875, -0.703125, 0.015625, 0, 0.03125, 1.984375, -1.984375],
        ),
        ([100, 0.4, 0.5, 1.5, 2.5, -2.5, -3.3, 0], [100, 0, 0, 2, 2, -2, -3, 0]),
        (
            [0.1, -0.05, 0.003, 0, 0, 0, 0, 0],
            [0.099609375, -0.0498046875, 0.0029296875, 0, 0, 0, 0, 0],
        ),
    ],
)
def test_bfp16_worked_examples(convert, block, expected):
    model = build(
        "(float[1, 8] x) => (float[1, 8] y) { y = MatMul(x, w) }", w=np.eye(8, dtype=np.float32)
    )
    result, _ = convert(convert_fp32_to_bfp16, model)
    assert run(result, {"x": np.float32([block])})[0].tolist() == [expected]
    assert one_block(np.float32(block).tolist()) == expected
    node = next(node for node in result.graph.node if node.domain == "com.vai.quantize")
    settings = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    assert node.op_type == "BFPFixNeuron"
    assert [
        settings[key] for key in ("bfp_method", "bit_width", "block_size", "rounding_mode")
    ] == [b"to_bfp", 16, 8, 2]


@given(
    arrays.arrays(
        np.float32,
        arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=11),
        elements=st.floats(width=32) | st.floats(-4, 4, width=32),
    ),
    st.sampled_from([0, 1, -1, -2]),
    st.sampled_from([14, 18]),
)
def test_bfp16_matches_the_definition(x, axis, opset):
    np.testing.assert_array_equal(
        block_session(axis, opset).run(None, {"x": x})[0], in_blocks(x, axis)
    )


def test_the_block_exponent_is_exact_around_every_power_of_two():
    powers = np.float32(2.0 ** np.arange(-130, 128))
    tops = np.concatenate(
        [np.nextafter(powers, np.float32(0)), powers, np.nextafter(powers, np.float32("inf"))]
    )
    x = tops[:, None] * np.float32([1, 0.99, 0.51, 1 / 128, 3 / 256, -0.3, 0.007, 0])
    np.testing.assert_array_equal(block_session(1, 14).run(None, {"x": x})[0], in_blocks(x, 1))


def test_one_loud_token_does_not_wipe_out_the_others_in_bfp16(convert):
    model = build(
        """(float[1, 8, 16] x) => (float[1, 8, 16] y) {
            product = MatMul(x, w)
            y = Add(product, x)
        }""",
        w=weight(16, 16),
    )
    x = normal(1, 8, 16)
    x[0, 0] *= 1000
    result, _ = convert(convert_fp32_to_bfp16, model)
    assert sqnr(run(model, {"x": x})[0][0, 1:], run(result, {"x": x})[0][0, 1:]) > 35
