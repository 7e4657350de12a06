"""The converters for layout, requantizing, repair and random data."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import quantline
from graphs import build, normal, operators, read_types, residual_net, run, sqnr, stored, weight
from projects import Project, cli, snapshot
from quantline.errors import QuantlineError
from quantline.tools.convert_a8w8_npu_to_a8w8_cpu import convert_a8w8_npu_to_a8w8_cpu as to_cpu
from quantline.tools.convert_nchw_to_nhwc import convert_nchw_to_nhwc as to_nhwc
from quantline.tools.convert_u16u8_to_u8u8 import convert_u16u8_to_u8u8 as to_u8
from quantline.tools.random_quantize import random_quantize
from quantline.tools.replace_inf_weights import replace_inf_weights

INF = np.inf
IMAGE = {"x": normal(1, 3, 16, 16)}
u8, i8, u16, f32 = np.uint8, np.int8, np.uint16, np.float32


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.onnx"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out" / "out.onnx"


@pytest.fixture
def convert(source, output):
    """Also checks that the input is untouched and the result valid."""

    def converted(tool, model, *arguments, **options):
        onnx.save(model, source)
        before = source.read_bytes()
        result = tool(source, output, *arguments, **options)
        assert source.read_bytes() == before
        onnx.checker.check_model(output, full_check=True)
        return onnx.load(output), result

    return converted


def integers(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape).astype(dtype)


def dims(value):
    return [d.dim_param or d.dim_value for d in value.type.tensor_type.shape.dim]


def exact(model, feed):
    return run(model, feed, optimize=False)


def dequantized(model, node_name, position):
    """The integers and the scale behind a node's input, found without the product's code."""
    (node,) = [node for node in model.graph.node if node.name == node_name]
    (maker,) = [other for other in model.graph.node if node.input[position] in other.output]
    constants = stored(model)
    return constants.get(maker.input[0]), constants[maker.input[1]]


def assert_bias_kept(before, after, layer):
    (old, old_scale), (new, scale) = (dequantized(m, layer, 2) for m in (before, after))
    assert new.dtype == np.int32
    product = dequantized(after, layer, 0)[1] * dequantized(after, layer, 1)[1]
    np.testing.assert_array_equal(scale, product)
    error = new * scale.astype(float) - old * old_scale.astype(float)
    assert (np.abs(error) <= 0.5001 * scale).all()


def in_microsoft_domain(model):
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    for node in model.graph.node:
        node.domain = "com.microsoft" if node.op_type.endswith("Linear") else ""
    return model


# Layout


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


# The NPU's biases


def npu_model():
    """One bias, in a Constant, behind two layers with unlike scales; and one behind a MatMul."""
    return build(
        """(float[2, 4] x) => (float[2, 3] one, float[2, 3] two, float[2, 3] three) {
            b = Constant<value = int8[3] {1, -128, 127}>()
            bias = DequantizeLinear(b, bs)
            w2d = DequantizeLinear<axis = 0>(w2, w2s)
            w1d = DequantizeLinear(w1, w1s)
            q = QuantizeLinear(x, s, z)
            d = DequantizeLinear(q, s, z)
            one = Gemm(d, w1d, bias)
            two = Gemm<transB = 1>(d, w2d, bias)
            turned = Transpose(w2d)
            product = MatMul(d, turned)
            three = Add(bias, product)
        }""",
        s=1 / 32,
        z=u8(128),
        bs=1 / 16,
        w1=integers(i8, 4, 3) // 2,
        w1s=1 / 64,
        w2=integers(i8, 3, 4) // 2,
        w2s=f32([1 / 8, 1 / 128, 1 / 256]),
    )


def test_a_shared_bias_takes_each_layers_scale(convert):
    new, _ = convert(to_cpu, npu_model())
    by_channel = [1 / 256, 1 / 4096, 1 / 8192]
    for node, position, wanted in [
        ("one", 2, 1 / 2048),
        ("two", 2, by_channel),
        ("three", 0, by_channel),
    ]:
        values, scale = dequantized(new, node, position)
        assert values.dtype == np.int32
        np.testing.assert_array_equal(scale, wanted)
        np.testing.assert_array_equal(values * scale, [1 / 16, -8, 127 / 16])
    assert "Constant" not in operators(new)
    feed = {"x": normal(2, 4)}
    np.testing.assert_allclose(run(new, feed), exact(npu_model(), feed), atol=1e-5)
    with pytest.raises(QuantlineError, match="no int8 bias"):
        convert(to_cpu, new)


def layer(op, weights, weight_scale, bias, bias_scale, zero_point, scale=0.03, axis=0, opset=17):
    return build(
        f"""(float[1, 4, 5, 5] x) => (float[1, 4, 5, 5] y) {{
            q = QuantizeLinear(x, s, z)
            d = DequantizeLinear(q, s, z)
            wd = DequantizeLinear<axis = {axis}>(w, ws)
            bd = DequantizeLinear<axis = 0>(b, bs)
            y = {op}(d, wd, bd)
        }}""",
        opset=opset,
        ir_version=10,
        **{"s": scale, "z": zero_point, "w": weights, "ws": weight_scale},
        **{"b": bias, "bs": bias_scale},
    )


def test_a_bias_is_rounded_not_truncated(convert):
    model = layer("Conv", integers(i8, 4, 4, 1, 1), 0.02, i8([1, -1, 2, 0]), 1.0, u8(128))
    new, _ = convert(to_cpu, model)
    assert dequantized(new, "y", 2)[0].tolist() == [1667, -1667, 3333, 0]  # 1 / 0.0006 = 1666.67


def test_a_grouped_transposed_convolution_repeats_its_scales(convert):
    weights, scales = integers(i8, 4, 2, 1, 1), f32([0.01, 0.02])
    model = layer("ConvTranspose<group = 2>", weights, scales, i8([1] * 4), 0.6, u8(128), axis=1)
    new, _ = convert(to_cpu, model)
    assert dequantized(new, "y", 2)[0].tolist() == [2000, 1000, 2000, 1000]


@pytest.mark.parametrize(
    ("scale", "axis", "reason"), [(1e-9, 0, "cannot hold"), (f32([1, 2, 3, 4]), 1, "differ")]
)
def test_a_bias_that_does_not_fit_stays(convert, scale, axis, reason):
    model = layer("Conv", integers(i8, 4, 4, 1, 1), scale, i8([9] * 4), 1.0, u8(128), axis=axis)
    new, result = convert(to_cpu, model)
    assert dequantized(new, "y", 2)[0].dtype == i8
    assert reason in result.notes[0]


def test_a_ryzenai_model_keeps_its_biases_and_outputs(tmp_path, convert):
    project = Project(tmp_path / "project", residual_net(), target="ryzenai")
    model = onnx.load(project.convert().model_path)
    new, _ = convert(to_cpu, model)
    for name in ("stem", "inner"):
        assert dequantized(model, name, 2)[0].dtype == i8
        assert_bias_kept(model, new, name)
    assert sqnr(exact(model, IMAGE), exact(new, IMAGE)) > 60


def test_weights_that_can_saturate_are_named_or_stored_unsigned(convert):
    model = layer("Conv", np.full((4, 4, 1, 1), 127, i8), 0.01, i8([1] * 4), 0.3, u8(128))
    assert "--uint8_weights" in convert(to_cpu, model)[1].notes[0]
    new, result = convert(to_cpu, model, uint8_weights=True)
    assert not result.notes
    np.testing.assert_array_equal(dequantized(new, "y", 1)[0], np.full((4, 4, 1, 1), 255, u8))
    feed = {"x": normal(1, 4, 5, 5)}
    np.testing.assert_allclose(run(new, feed), exact(model, feed), atol=1e-5)


# 16 bits to 8


@pytest.mark.parametrize("microsoft", [False, True])
@pytest.mark.parametrize("weight_scale", [f32(0.001), f32([0.001, 0.002, 0.0005, 0.001])])
def test_an_int32_bias_keeps_its_real_value(convert, microsoft, weight_scale):
    bias_scale = f32(1e-4) * weight_scale
    bias = np.rint(f32([1, -1, 0.5, 0]) / bias_scale).astype(np.int32)
    weights, opset = integers(u8, 4, 4, 1, 1), 17 if microsoft else 21
    model = layer("Conv", weights, weight_scale, bias, bias_scale, u16(30000), 1e-4, opset=opset)
    new, _ = convert(to_u8, in_microsoft_domain(model) if microsoft else model)
    assert_bias_kept(model, new, "y")
    assert [entry.domain for entry in new.opset_import] == [""]
    constants = stored(new)
    (quantizer,) = [node for node in new.graph.node if node.op_type == "QuantizeLinear"]
    assert constants[quantizer.input[1]] == pytest.approx(0.0257)
    assert (constants[quantizer.input[2]].dtype, constants[quantizer.input[2]]) == (u8, 117)
    np.testing.assert_array_equal(dequantized(new, "y", 1)[0], weights)
    feed = {"x": normal(1, 4, 5, 5)}
    assert sqnr(exact(model, feed), run(new, feed)) > 35


@pytest.mark.parametrize(
    ("attributes", "scale", "zero_point"),
    [
        ("", f32(1e-3), u16(40000)),
        ("<axis = -1>", f32([1e-3, 2e-3, 1e-4, 1e-3]), u16([0, 65535, 128, 32768])),
        ("<axis = 1, block_size = 2>", f32([[1e-3, 2e-3]] * 50), u16([[9, 50000]] * 50)),
    ],
)
def test_constants_are_rounded_and_do_not_wrap(convert, attributes, scale, zero_point):
    text = f"""(float[1] x) => (float[50, 4] y) {{
        d = DequantizeLinear{attributes}(c, s, z)  y = Add(d, x) }}"""
    values = np.concatenate([u16([[0] * 4, [65535] * 4]), integers(u16, 48, 4)])
    model = build(text, 21, 10, c=values, s=scale, z=zero_point)
    new, _ = convert(to_u8, model)
    assert u16 not in [array.dtype for array in stored(new).values()]
    step, feed = 257 * (scale.repeat(2, 1) if scale.ndim == 2 else scale), {"x": f32([0])}
    assert (np.abs(exact(new, feed)[0] - exact(model, feed)[0]) <= 0.501 * step).all()


def test_absent_zero_points_moved_integers_and_a_shared_scale(convert):
    model = build(
        """(float[2, 3] x, uint16[2, 3] raw) => (float[3, 2] y, float[2, 3] narrow,
            uint16[2, 3] q) {
            q = QuantizeLinear<output_dtype = 4>(x, s)
            moved = Transpose(q)
            y = DequantizeLinear(moved, s)
            small = DequantizeLinear(c, s)
            fed = DequantizeLinear(raw, s)
            narrow = Add(small, fed)
        }""",
        opset=21,
        ir_version=10,
        s=1e-4,
        c=u8([100]),
    )
    new, result = convert(to_u8, model)
    x = np.arange(6, dtype=f32).reshape(2, 3)
    y, narrow, q = exact(new, {"x": x, "raw": np.full((2, 3), 10, u8)})
    np.testing.assert_array_equal(q, np.rint(x / 0.0257).astype(u8), strict=True)
    np.testing.assert_allclose(y, q.T * 0.0257, rtol=1e-6)
    np.testing.assert_allclose(narrow, 0.01 + 0.257, rtol=1e-6)
    assert [note.split()[0] for note in result.notes] == ["raw", "q"]


def test_arithmetic_on_uint16_integers_is_refused(convert):
    text = """(float[2] x) => (float[2] y, float[2] cast) {
        q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z)  cast = Cast<to = 1>(q) }"""
    with pytest.raises(QuantlineError, match=r"cast .* computes on the uint16"):
        convert(to_u8, build(text, 21, 10, s=0.1, z=u16(3)))


def test_a_qnn_model_with_fixed_scales_still_follows_the_rules(tmp_path, convert, output):
    net = build(
        """(float[1, 3, 16, 16] x) => (float[1, 8, 14, 4] y) {
            first = Conv(x, w1, b1)  gate = Sigmoid(first)  second = Conv(gate, w2, b2)
            bent = Tanh(second)  product = MatMul(bent, w3)  y = Add(product, b3)
        }""",
        **{"w1": weight(8, 3, 3, 3), "w2": weight(8, 8, 1, 1), "w3": weight(14, 4)},
        **{"b1": normal(8), "b2": normal(8, seed=1), "b3": normal(4)},
    )
    project = Project(tmp_path / "project", net, target="qnn", activation_dtype="uint16")
    model = onnx.load(project.convert().model_path)
    assert dequantized(model, "second", 0)[1] == 2.0**-16
    new, result = convert(to_u8, model)
    assert_bias_kept(model, new, "first")
    assert_bias_kept(model, new, "second")
    assert result.changes[-1].startswith("3 bias(es)")
    assert u16 not in [array.dtype for array in stored(new).values()]
    assert sqnr(exact(net, IMAGE), exact(new, IMAGE)) > 30
    assert sqnr(exact(net, IMAGE), run(new, IMAGE)) > 30  # with integer kernels
    (signed, _), (unsigned, _) = (dequantized(m, "first", 1) for m in (model, new))
    np.testing.assert_array_equal(unsigned, (signed.astype(int) + 128).astype(u8), strict=True)
    assert cli("check", output, "--target", "qnn").exit_code == 0


def test_recorded_io_scales_follow_the_change(convert, source, output):
    text = """(uint16[1, 3, 5, 6] x) => (float[1, 3, 5, 6] y) {
        y = DequantizeLinear(x, s, z) }"""
    onnx.save(build(text, 21, 10, s=f32([1, 2, 4]), z=u16([0, 257, 514])), source)
    assert cli("inspect", source, "--stamp").exit_code == 0
    convert(to_nhwc, convert(to_u8, onnx.load(source))[0])
    (x,) = quantline.io_quantization(onnxruntime.InferenceSession(output)).inputs
    assert (np.ravel(x.scale).tolist(), np.ravel(x.zero_point).tolist(), x.axis) == (
        [257, 514, 1028],
        [0, 1, 2],
        3,
    )


@pytest.mark.parametrize(("tool", "zero_point"), [(to_cpu, u8(128)), (to_u8, u16(32768))])
def test_requantizing_in_a_branch_and_a_function(convert, tool, zero_point):
    model = build(
        """(float[1, 2] x, bool c) => (float[1, 2] y) {
            d = local.Pair(x, s, z)
            y = If(c) <then_branch = a () => (float[1, 2] p) {
                    b = Constant<value = int8[2] {3, -7}>()
                    bd = DequantizeLinear(b, bs)  wd = DequantizeLinear(w, ws)
                    sums = Gemm(d, wd, bd)  p = local.Pair(sums, s, z)
                }, else_branch = b () => (float[1, 2] n) { n = Neg(x) }>
        }
        <domain: "local", opset_import: ["" : 21]>
        Pair (v, s, z) => (r) { q = QuantizeLinear(v, s, z)  r = DequantizeLinear(q, s, z) }""",
        opset=21,
        ir_version=10,
        s=4 / int(zero_point),
        z=zero_point,
        w=i8([[50, -20], [7, 60]]),
        ws=1 / 128,
        bs=1 / 8,
    )
    model.opset_import.append(helper.make_opsetid("local", 1))
    new, _ = convert(tool, model)
    (choice,) = [node for node in new.graph.node if node.op_type == "If"]
    branch = helper.get_node_attr_value(choice, "then_branch")
    types = {t.data_type for t in (*branch.initializer, *new.graph.initializer)}
    assert TensorProto.INT32 in types and TensorProto.UINT16 not in types
    feed = {"x": f32([[1, -2]]), "c": np.array(True)}
    np.testing.assert_allclose(exact(new, feed), exact(model, feed), atol=0.03)


def test_requantizers_name_a_model_of_the_wrong_kind(convert):
    for tool in (to_cpu, to_u8):
        with pytest.raises(QuantlineError, match="float or not in Q/DQ form"):
            convert(tool, residual_net())
    with pytest.raises(QuantlineError, match="no uint16 tensor, only int8, uint8"):
        convert(to_u8, npu_model())


# Infinities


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


# Random data


@pytest.mark.parametrize(
    ("config", "types"),
    [
        ("XINT8", ["uint8", "int8", "int8"]),
        ("A8W8", ["int8", "int8", "int32"]),
        ("a16w8", ["int16", "int8", "int32"]),
        ("S8S8_AAWS", ["int8", "int8", "int32"]),
        ("U8S8_AAWS", ["uint8", "int8", "int32"]),
        ("U16S8_AAWS", ["uint16", "int8", "int32"]),
        ("U8U8_AAWA", ["uint8", "uint8", "int32"]),
    ],
)
def test_each_preset_gives_its_types(convert, output, config, types):
    new, result = convert(random_quantize, residual_net(), config)
    assert result.verdict == "unverified"
    assert read_types(output)["inner"] == types
    scale = dequantized(new, "inner", 1)[1]
    assert scale.size == 1 and (np.log2(scale) % 1 == 0) == (config == "XINT8")


@pytest.mark.parametrize("subgraph", ["[inner], [last]", "inner:last"])
def test_random_quantize_from_the_command_line(source, output, subgraph):
    onnx.save(residual_net(), source)
    done = cli(
        *("tools", "random_quantize", "--quantized_model_path", output),
        *("--input_model_path", source, "--exclude_nodes", "y;Flatten"),
        *("--exclude_subgraphs", subgraph, "--save_as_external_data", "-m", "x:(2,3,16,16)"),
    )
    assert done.exit_code == 0 and "unverified" in done.output
    report = json.loads(output.with_name("out_report.json").read_text())
    floats = {node["name"] for node in report["nodes"] if node["precision"] == "float32"}
    assert {"inner", "sum", "last", "y"} <= floats and "stem" not in floats
    assert output.with_name("out.onnx.data").stat().st_size > output.stat().st_size
    assert dims(onnx.load(output).graph.input[0]) == [2, 3, 16, 16]
    assert run(output, {"x": normal(2, 3, 16, 16)})[0].shape == (2, 10)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config", "MX9"], "MX9 has no counterpart"),
        (["--config", "BF16"], "convert_fp32_to_bf16"),
        (["--exclude_subgraphs", "inner"], "write each as"),
    ],
)
def test_random_quantize_refuses_by_name(source, output, flags, message):
    onnx.save(residual_net(), source)
    done = cli("tools", "random_quantize", "--input_model", source, "--quant_model", output, *flags)
    assert done.exit_code == 2 and message in done.output
    assert not output.exists()


# All five


def sample_for(tool):
    if tool == "convert_a8w8_npu_to_a8w8_cpu":
        return npu_model()
    if tool == "convert_u16u8_to_u8u8":
        weights, bias = integers(u8, 4, 4, 1, 1), np.int32([5] * 4)
        return layer("Conv", weights, 0.01, bias, 1e-6, u16(9), 1e-4, opset=21)
    model = residual_net()
    if tool == "replace_inf_weights":
        broken = weight(10, 64)
        broken[0, 0] = INF
        (tensor,) = [tensor for tensor in model.graph.initializer if tensor.name == "w4"]
        tensor.CopyFrom(numpy_helper.from_array(broken, "w4"))
    return model


TOOLS = [
    *("convert_nchw_to_nhwc", "convert_a8w8_npu_to_a8w8_cpu", "convert_u16u8_to_u8u8"),
    *("replace_inf_weights", "random_quantize"),
]


@pytest.mark.parametrize("tool", TOOLS)
def test_external_data_is_read_and_never_replaced(source, output, tool):
    model = sample_for(tool)
    onnx.save(model, source, save_as_external_data=True, location="weights", size_threshold=0)
    before = snapshot(source.parent)
    for target in (source, source.with_name("weights")):
        refused = cli("tools", tool, source, target)
        assert refused.exit_code == 2 and "replace the input" in refused.output
    done = cli("tools", tool, "--output", output, source)
    assert done.exit_code == 0, done.output
    assert {path: path.read_bytes() for path in before} == before
    source.with_name("weights").unlink()
    onnx.checker.check_model(onnx.load(output), full_check=True)


@pytest.mark.parametrize("tool", TOOLS)
def test_each_runs_as_a_module(source, output, tool):
    onnx.save(sample_for(tool), source)
    command = [sys.executable, "-m", f"quantline.tools.{tool}", source, output]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    onnx.checker.check_model(output, full_check=True)
