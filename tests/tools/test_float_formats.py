"""bfloat16, BFP16 and float16, against ml_dtypes, worked examples and onnx's evaluator."""

import math
import subprocess
import sys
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

from graphs import build, normal, operators, reference, residual_net, run, sqnr, stored, weight
from projects import cli, random_feed, snapshot
from quantline import QuantlineError
from quantline.export import float_functions as functions
from quantline.export.float_simulation import round_to_bfloat16
from quantline.tools.convert_fp16_to_bf16 import convert_fp16_to_bf16
from quantline.tools.convert_fp16_to_bfp16 import convert_fp16_to_bfp16
from quantline.tools.convert_fp16_to_fp32 import convert_fp16_to_fp32
from quantline.tools.convert_fp32_to_bf16 import convert_fp32_to_bf16
from quantline.tools.convert_fp32_to_bfp16 import convert_fp32_to_bfp16
from quantline.tools.convert_fp32_to_fp16 import convert_fp32_to_fp16

FORMATS = ("with_cast", "vitisqdq", "customqdq", "simulate_bf16", "bf16")


@pytest.fixture
def convert(tmp_path):
    def apply(tool, model, *arguments, **options):
        onnx.save(model, tmp_path / "in.onnx")
        result = tool(tmp_path / "in.onnx", tmp_path / "out.onnx", *arguments, **options)
        onnx.checker.check_model(result.path, full_check=True)
        return onnx.load(result.path)

    return apply


def as_bits(array):
    return np.where(np.isnan(array), np.float32("nan"), array).view(np.uint32)


@cache
def bfloat16_session(form):
    model = ir.from_proto(build("(float[N] x) => (float[N] y) { y = Neg(x) }"))
    round_to_bfloat16(model, form)
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())


@pytest.mark.parametrize("form", FORMATS[:4])
@given(arrays.arrays(np.uint32, 64), st.sampled_from([None, 0x7FFF, 0x8000, 0x8001]))
def test_bfloat16_is_that_of_ml_dtypes_bit_for_bit(form, bits, low_half):
    x = (bits if low_half is None else bits & 0xFFFF0000 | low_half).view(np.float32)
    with np.errstate(all="ignore"):
        expected = -x.astype(ml_dtypes.bfloat16).astype(np.float32)
    (y,) = bfloat16_session(form).run(None, {"x": x})
    np.testing.assert_array_equal(as_bits(y), as_bits(expected))


@pytest.mark.parametrize("form", FORMATS)
def test_bfloat16_constants_round_to_even(convert, form):
    constants = np.float32([1.00390625, 1.01171875, 65504])
    model = build("(float[3] x) => (float[3] y) { y = Mul(x, c) }", c=constants)
    result = convert(convert_fp32_to_bf16, model, form)
    (y,) = (reference if form == "bf16" else run)(result, {"x": np.ones(3, np.float32)})
    assert y.tolist() == [1, 1.015625, 65536]


def test_each_bfloat16_format_has_its_own_graph(convert):
    graphs = {form: convert(convert_fp32_to_bf16, residual_net(), form) for form in FORMATS}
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
    result = convert(convert_fp32_to_bfp16, model)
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


AWKWARD = """
<ir_version: 8, opset_import: ["" : 17, "local" : 1]>
awkward (float[1, 2, 6, 6] x, bool flag)
=> (float[1, 2, 12, 12] y, float[1, 2, 6, 6] z, float[1] area, float[1, 2, 6, 6] looped) {
    w = Constant<value = float[2, 2, 1, 1] {0.5, -1.3, 0.7, 0.2}>()
    scales = Constant<value = float[4] {1, 1, 2, 2}>()
    conv = Conv(x, w)
    whole = Cast<to = 7>(x)
    again = Cast<to = 1>(whole)
    shape = Shape(x)
    zeros = ConstantOfShape(shape)
    halves = ConstantOfShape<value = float[1] {0.5}>(shape)
    sum = Sum(conv, again, zeros, halves)
    twice = local.Twice(sum)
    y = Resize(twice, , scales)
    z = If(flag) <
        then_branch = a () => (float[1, 2, 6, 6] one) {
            k = Constant<value = float {1.7}>()
            one = Mul(conv, k)
        },
        else_branch = b () => (float[1, 2, 6, 6] two) { two = Add(x, sum) }
    >
    sizes = Cast<to = 1>(shape)
    product = ReduceProd(sizes)
    odd = Constant<value = float[1] {57.0}>()
    factor = Mul(product, odd)
    exact = Cast<to = 7>(factor)
    seven = Constant<value = int64[1] {7}>()
    rest = Mod(exact, seven)
    area = Cast<to = 1>(rest)
    count = Constant<value = int64 {2}>()
    go = Constant<value = bool {1}>()
    looped = Loop(count, go, x) <body = c (int64 i, bool more, float[1, 2, 6, 6] state)
    => (bool still, float[1, 2, 6, 6] next) {
        still = Identity(more)
        next = Add(state, conv)
    }>
}
<domain: "local", opset_import: ["" : 17]>
Twice (v) => (t) { two = Constant<value = float {2.0}>() t = Mul(v, two) }
"""


@pytest.fixture
def half(convert):
    """The awkward model in float16, checked below against the reference evaluator."""
    return convert(convert_fp32_to_fp16, onnx.parser.parse_model(AWKWARD), True)


TOOLS = [
    *((convert_fp32_to_bf16, (form,), 35) for form in FORMATS),
    *((convert_fp16_to_bf16, (form,), 35) for form in FORMATS),
    (convert_fp32_to_bfp16, (), 30),
    (convert_fp16_to_bfp16, (), 30),
    (convert_fp32_to_fp16, (), 55),
    (convert_fp16_to_fp32, (), 55),
]


@pytest.mark.parametrize(("tool", "arguments", "decibels"), TOOLS)
def test_subgraphs_casts_fills_scales_and_functions(convert, half, tool, arguments, decibels):
    original = onnx.parser.parse_model(AWKWARD)
    source = half if "fp16_to" in tool.__name__ else original
    result = convert(tool, source, *arguments)
    assert [v.name for v in result.graph.output] == ["y", "z", "area", "looped"]
    kept_type = np.float16 if source is half and tool is not convert_fp16_to_fp32 else np.float32
    x = np.float32(np.float16(normal(1, 2, 6, 6)).astype(ml_dtypes.bfloat16))
    for flag in map(np.array, (True, False)):
        evaluate = reference if arguments == ("bf16",) or tool is convert_fp32_to_fp16 else run
        actual = evaluate(result, {"x": x.astype(kept_type), "flag": flag})
        assert {output.dtype for output in actual} == {np.dtype(kept_type)}
        expected = run(original, {"x": x, "flag": flag})
        assert min(map(sqnr, expected, actual)) > decibels
        assert actual[2] == expected[2]  # arithmetic on sizes is exact
        if tool is not convert_fp16_to_fp32 and arguments != ("simulate_bf16",):
            assert sqnr(expected[1], actual[1]) < 90  # the branches were converted too


def test_widening_leaves_no_float16_also_in_sequences(convert):
    model = build(
        """(float16[2, 2] x) => (float16[4, 2] y) {
            empty = SequenceEmpty<dtype = 10>()
            one = SequenceInsert(empty, x)
            two = SequenceInsert(one, w)
            y = ConcatFromSequence<axis = 0>(two)
        }""",
        w=np.float16([[1, 2], [3, 0.1]]),
    )
    result = convert(convert_fp16_to_fp32, model)
    assert "float16" not in onnx.printer.to_text(onnx.shape_inference.infer_shapes(result))
    assert run(result, {"x": np.float32([[1e6, 0], [0, 0]])})[0].ravel().tolist() == [
        1e6,
        0,
        0,
        0,
        1,
        2,
        3,
        float(np.float16(0.1)),
    ]


def test_widening_a_part_keeps_the_rest(convert):
    half = convert(convert_fp32_to_fp16, residual_net(), True)
    result = convert(convert_fp16_to_fp32, half, ["inner:last"])
    types = {name: stored(result)[name].dtype.name for name in ("w1", "w2", "w3", "w4")}
    assert types == {"w1": "float16", "w2": "float32", "w3": "float32", "w4": "float16"}
    with pytest.raises(QuantlineError, match="Did you mean inner"):
        convert(convert_fp16_to_fp32, half, ["iner:last"])


def test_float16_keeps_what_would_overflow_and_changes_no_constant_that_it_can_hold(convert):
    model = build(
        """(float[2, 16] x) => (float[2, 16] y, float[2, 16] z) {
            mean = ReduceMean<axes = [-1]>(x)
            centred = Sub(x, mean)
            square = Pow(centred, two)
            variance = ReduceMean<axes = [-1]>(square)
            safe = Add(variance, epsilon)
            deviation = Sqrt(safe)
            norm = Div(centred, deviation)
            y = MatMul(norm, w)
            z = Min(x, large)
        }""",
        two=2.0,
        epsilon=1e-12,
        large=30000.0,
        w=weight(16, 16),
    )
    result = convert(convert_fp32_to_fp16, model)
    x = np.stack([300 * normal(16), np.full(16, 300, np.float32)])  # the second has no variance
    assert min(map(sqnr, run(model, {"x": x}), reference(result, {"x": x}))) > 55
    constants = stored(result)
    assert (constants["w"].dtype, constants["large"], constants["epsilon"]) == (
        np.float16,
        30000,
        np.float32(1e-12),
    )


def masked():
    return build(
        """(float[4, 16] x, float[4, 16] mask) => (float[4, 16] y) {
            scores = MatMul(x, w)
            penalty = Mul(mask, lowest)
            masked = Add(scores, penalty)
            y = Softmax(masked)
        }""",
        w=weight(16, 16),
        lowest=float(np.finfo(np.float32).min),
    )


@pytest.mark.parametrize(
    ("tool", "arguments", "decibels"), [t for t in TOOLS if "fp32_to" in t[0].__name__]
)
def test_an_attention_mask_survives(convert, tool, arguments, decibels):
    feed = {"x": normal(4, 16), "mask": np.float32(normal(4, 16, seed=1) > 0.5)}
    result = convert(tool, masked(), *arguments)
    evaluate = reference if arguments == ("bf16",) or tool is convert_fp32_to_fp16 else run
    assert sqnr(run(masked(), feed)[0], evaluate(result, feed)[0]) > decibels


def test_external_data_stays_external_and_the_input_stays_whole(tmp_path, monkeypatch):
    (source := tmp_path / "in").mkdir()
    onnx.save(residual_net(), source / "m.onnx", save_as_external_data=True, location="w.onnx.data")
    before = snapshot(source)
    monkeypatch.chdir(tmp_path)
    feed = random_feed(residual_net(), 0)
    for tool in (convert_fp32_to_fp16, convert_fp32_to_bf16, convert_fp32_to_bfp16):
        result = tool("in/m.onnx", "out/m.onnx")
        assert {path.name for path in (tmp_path / "out").iterdir()} == {"m.onnx", "m.onnx.data"}
        assert sqnr(run(residual_net(), feed)[0], run(result.path, feed)[0]) > 30
    for output in ("in/m.onnx", "in/w.onnx"):
        with pytest.raises(QuantlineError, match="would replace the input"):
            convert_fp32_to_bf16("in/m.onnx", output)
    assert snapshot(source) == before


def test_a_constant_in_external_data_is_carried_along(tmp_path):
    model = build("(float[2] x) => (float[2] y) { y = Constant<value = float[2] {1, 2}>() }")
    model.graph.node[0].attribute[0].t.CopyFrom(
        onnx.numpy_helper.from_array(np.float32([1, 2]), "c")
    )
    external = {"save_as_external_data": True, "convert_attribute": True, "size_threshold": 0}
    onnx.save(model, tmp_path / "m.onnx", **external)
    result = convert_fp32_to_fp16(tmp_path / "m.onnx", tmp_path / "elsewhere" / "m.onnx")
    assert run(result.path, {"x": np.float32([0, 0])})[0].tolist() == [1, 2]


def test_a_model_of_the_wrong_kind_is_told(convert, half, project):
    job = project(residual_net(), count=2)
    job.convert()
    for tool, model, message in (
        (convert_fp32_to_bf16, half, "is fp16, not fp32. Use convert_fp16_to_bf16"),
        (convert_fp16_to_bfp16, residual_net(), "Use convert_fp32_to_bfp16"),
        (convert_fp16_to_fp32, residual_net(), "nothing to convert"),
        (convert_fp32_to_fp16, onnx.load(job.quantized), "is quantized"),
        (convert_fp32_to_bf16, convert(convert_fp32_to_bf16, residual_net()), "already"),
        (convert_fp32_to_bf16, convert(convert_fp32_to_bfp16, residual_net()), "already"),
    ):
        with pytest.raises(QuantlineError, match=message):
            convert(tool, model)


def test_the_three_doors_write_the_same_model(tmp_path):
    source, paths = tmp_path / "m.onnx", [tmp_path / f"{n}.onnx" for n in range(3)]
    onnx.save(residual_net(), source)
    convert_fp32_to_bf16(source, paths[0], "vitisqdq")
    result = cli(
        "tools",
        "convert_fp32_to_bf16",
        "--output",
        paths[1],
        "--input",
        source,
        "--format",
        "vitisqdq",
    )
    assert "Rounded 16 tensor(s)" in result.output
    assert "y on a random input: cosine 0.9999" in result.output
    module = [sys.executable, "-m", "quantline.tools.convert_fp32_to_bf16"]
    subprocess.run(
        [*module, source, paths[2], "--format", "vitisqdq"], check=True, capture_output=True
    )
    assert len({path.read_bytes() for path in paths}) == 1
    for arguments in (
        ["convert_fp32_to_bf61"],
        ["convert_fp32_to_bf16", source],
        ["convert_fp32_to_bf16", source, paths[0], "--format", "x"],
    ):
        assert cli("tools", *arguments).exit_code == 2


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
    result = convert(convert_fp32_to_bfp16, model)
    assert sqnr(run(model, {"x": x})[0][0, 1:], run(result, {"x": x})[0][0, 1:]) > 35
