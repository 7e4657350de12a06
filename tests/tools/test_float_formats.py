"""The float converters on awkward graphs and files, against onnxruntime and onnx's evaluator."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

from converters import BFLOAT16_FORMATS
from graphs import build, normal, reference, residual_net, run, sqnr, stored, weight
from projects import cli, random_feed, snapshot
from quantline import QuantlineError
from quantline.tools.convert_fp16_to_bf16 import convert_fp16_to_bf16
from quantline.tools.convert_fp16_to_bfp16 import convert_fp16_to_bfp16
from quantline.tools.convert_fp16_to_fp32 import convert_fp16_to_fp32
from quantline.tools.convert_fp32_to_bf16 import convert_fp32_to_bf16
from quantline.tools.convert_fp32_to_bfp16 import convert_fp32_to_bfp16
from quantline.tools.convert_fp32_to_fp16 import convert_fp32_to_fp16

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
    return convert(convert_fp32_to_fp16, onnx.parser.parse_model(AWKWARD), True)[0]


TOOLS = [
    *((convert_fp32_to_bf16, (form,), 35) for form in BFLOAT16_FORMATS),
    *((convert_fp16_to_bf16, (form,), 35) for form in BFLOAT16_FORMATS),
    (convert_fp32_to_bfp16, (), 30),
    (convert_fp16_to_bfp16, (), 30),
    (convert_fp32_to_fp16, (), 55),
    (convert_fp16_to_fp32, (), 55),
]


@pytest.mark.parametrize(("tool", "arguments", "decibels"), TOOLS)
def test_subgraphs_casts_fills_scales_and_functions(convert, half, tool, arguments, decibels):
    original = onnx.parser.parse_model(AWKWARD)
    source = half if "fp16_to" in tool.__name__ else original
    result, _ = convert(tool, source, *arguments)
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
    result, _ = convert(convert_fp16_to_fp32, model)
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
    half, _ = convert(convert_fp32_to_fp16, residual_net(), True)
    result, _ = convert(convert_fp16_to_fp32, half, ["inner:last"])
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
    result, _ = convert(convert_fp32_to_fp16, model)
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
    result, _ = convert(tool, masked(), *arguments)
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
        (convert_fp32_to_bf16, convert(convert_fp32_to_bf16, residual_net())[0], "already"),
        (convert_fp32_to_bf16, convert(convert_fp32_to_bfp16, residual_net())[0], "already"),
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
