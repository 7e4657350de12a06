"""The converters for the NPU's biases, and from 16 bits to 8."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import quantline
from converters import (
    IMAGE,
    assert_bias_kept,
    dequantized,
    exact,
    f32,
    i8,
    in_microsoft_domain,
    integers,
    layer,
    npu_model,
    u8,
    u16,
)
from graphs import build, normal, operators, residual_net, run, sqnr, stored, weight
from projects import Project, cli
from quantline.errors import QuantlineError
from quantline.tools.convert_a8w8_npu_to_a8w8_cpu import convert_a8w8_npu_to_a8w8_cpu as to_cpu
from quantline.tools.convert_nchw_to_nhwc import convert_nchw_to_nhwc as to_nhwc
from quantline.tools.convert_u16u8_to_u8u8 import convert_u16u8_to_u8u8 as to_u8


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


def test_a_one_channel_convolution_is_depthwise_and_cannot_saturate(convert):
    weights = np.full((1, 1, 3, 3), 127, i8)
    model = layer("Conv<pads = [1, 1, 1, 1]>", weights, 0.01, i8([1]), 0.3, u8(128))
    assert not convert(to_cpu, model)[1].notes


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
