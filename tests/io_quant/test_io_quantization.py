import json
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import quantline
from graphs import build, normal, residual_net, run, sqnr
from projects import cli
from quantline import QuantlineError, io_quant, io_quantization
from quantline.export.stamp import stamp
from quantline.io_quant import STAMP_KEY, Grid, ModelError

DATA = Path(__file__).parents[1] / "data"
TRUE = json.loads((DATA / "true_values.json").read_text())
CONSTANTS = {
    **{"s": 0.5, "s2": 0.25, "s3": 2.0, "z": np.uint8(3), "z2": np.uint8(7), "z3": np.uint8(9)},
    **{"sv": np.float32([0.5, 0.25, 2]), "zv": np.uint8([1, 2, 3]), "w": np.ones((2, 2), np.uint8)},
    **{"zero": [0], "one": [1], "two": [2], "three": 3.0, "none": np.uint8([])},
}
A, B, C = Grid("uint8", 0.5, 3), Grid("uint8", 0.25, 7), Grid("uint8", 2.0, 9)


def traced(text, **constants):
    """Stamping a graph in memory and reading a file's bytes must agree."""
    model = build(text, opset=21, ir_version=10, **CONSTANTS | constants)
    interface, in_memory = io_quantization(model), ir.from_proto(model)
    stamp(in_memory)
    assert in_memory.metadata_props[STAMP_KEY] == io_quant.stamp_text(interface)
    return interface


def as_ort(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path.with_suffix(".ort"))
    onnxruntime.InferenceSession(path, options)
    return onnxruntime.InferenceSession(path.with_suffix(".ort"))


def copied(folder, name="tiny_int8"):
    return Path(shutil.copy(DATA / f"{name}.onnx", folder))


@pytest.mark.parametrize("name", TRUE)
def test_tflite_models_give_their_true_values(name):
    path = DATA / f"{name}.onnx"
    printed = json.loads(cli("inspect", path, "--json").output)
    for side in ("input", "output"):
        assert printed[f"{side}s"] == [TRUE[name][side] | {"axis": None}]
    assert printed["operators"]["Conv"] == 2
    sources = onnx.load(path), onnxruntime.InferenceSession(path), str(path)
    assert all(io_quantization(source) == io_quant.read(path) for source in sources)


@pytest.mark.parametrize("name", TRUE)
def test_the_copied_file_works_without_onnx(name, tmp_path):
    shutil.copy(io_quant.__file__, tmp_path)
    path = copied(tmp_path, name)
    cli("inspect", path, "--stamp", "-o", tmp_path / "stamped.onnx")
    as_ort(tmp_path / "stamped.onnx")
    script = f"""
import json, sys
sys.modules.update(onnx=None, onnx_ir=None, quantline=None, google=None)
import io_quant, onnxruntime
for source in ({path.name!r}, onnxruntime.InferenceSession("stamped.ort")):
    io = io_quant.read(source)
    ends = dict(input=io.inputs[0], output=io.outputs[0])
    fields = "name", "shape", "dtype", "scale", "zero_point"
    print(json.dumps({{k: {{f: getattr(t, f) for f in fields}} for k, t in ends.items()}}))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert [*map(json.loads, printed.splitlines())] == [TRUE[name]] * 2


@pytest.mark.parametrize(
    ("body", "at_input", "at_output"),
    [
        ("r = DequantizeLinear(x, s, z) y = QuantizeLinear(r, s2, z2)", [A], [B]),
        ("y = QLinearMatMul(x, s, z, w, s2, z2, s3, z3)", [A], [C]),
        ("y = QLinearConv(w, s, z, x, s2, z2, s3, z3)", [B], [C]),
        ("y = com.microsoft.QLinearAdd(x, s, z, x, s2, z2, s3, z3)", [A, B], [C]),
        ("y = com.microsoft.QLinearSigmoid(x, s, z, s2, z2)", [A], [B]),
        ("y = com.microsoft.QGemm(x, s, z, w, s2, z2, , s3, z3)", [A], [C]),
        ("y = com.microsoft.QGemm(x, s, z, w, s2, z2)", [A], []),
        ("y = com.microsoft.QLinearConcat(s3, z3, w, s, z, x, s2, z2)", [B], [C]),
        ("t = MatMulInteger(x, w, z) y = Cast<to = 2>(t)", [Grid("uint8", None, 3)], []),
        ("c = Cast<to = 1>(x) d = Sub(c, three) r = Mul(s, d) y = Cast<to = 2>(r)", [A], []),
        ("c = Cast<to = 1>(x) d = Sub(c, s) r = Mul(d, s) y = Cast<to = 2>(r)", [], []),
        ("c = Cast<to = 1>(x) y, k, n = DynamicQuantizeLinear(c)", [], []),
        ("k = Abs(s) r = DequantizeLinear(x, k, z) y = QuantizeLinear(r, k, z)", [], []),
        ("g = Gather(w, x) r = DequantizeLinear(g, s, z) y = Identity(x)", [], []),
        (
            "r = DequantizeLinear(x, s) y = QuantizeLinear(r, s2, none)",
            [Grid("uint8", 0.5, 0)],
            [Grid("uint8", 0.25, 0)],
        ),
        (
            """k = Constant<value_float = 0.5>() i = Identity(k) n = Constant<value = int32 {3}>()
            c = Cast<to = 2>(n) r = DequantizeLinear(x, i, c) y = QuantizeLinear(r, k, c)""",
            [A],
            [A],
        ),
        (
            """a, b = Split<num_outputs = 2>(x) p = DequantizeLinear(a, s, z)
            q = DequantizeLinear(b, s2, z2) u = QuantizeLinear(p, s3, z3)
            v = QuantizeLinear(q, s, z) y = Concat<axis = 0>(u, v, u)""",
            [A, B],
            [C, A],
        ),
        (
            """y = If(w) <
            then_branch = a () => (o) { r = DequantizeLinear(x, s, z) o = QuantizeLinear(r, s, z) },
            else_branch = b () => (o) { r = DequantizeLinear(x, s, z) o = QuantizeLinear(r, s3, z3)
            }>""",
            [A],
            [A, C],
        ),
    ],
)
def test_each_form(body, at_input, at_output):
    io = traced(f"(uint8[2, 2] x) => (uint8[2, 2] y) {{ {body} }}")
    assert (io.inputs[0].grids, io.outputs[0].grids) == (at_input, at_output)


@pytest.mark.parametrize(
    "op",
    [
        *("Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand"),
        *("Slice", "Gather", "Split", "Concat", "Tile", "DepthToSpace"),
    ],
)
def test_data_movement_is_walked_through(op):
    io = traced(f"""(uint8[2] x) => (uint8[2] y) {{ a = {op}(x) r = DequantizeLinear(a, s, z)
        q = QuantizeLinear(r, s2, z2) y = {op}(q) }}""")
    assert (io.inputs[0].grids, io.outputs[0].grids) == ([A], [B])


@pytest.mark.parametrize(
    ("shape", "move", "inner_axis", "axis"),
    [
        ([2, 4, 5, 3], "Transpose<perm = [0, 3, 1, 2]>(x)", 1, 3),
        ([2, 4, 5, 3], "Transpose<perm = [0, 3, 1, 2]>(x)", -3, 3),
        ([3, 4, 5], "Transpose(x)", 2, 0),
        ([3, 4], "Unsqueeze(x, zero)", 1, 0),
        ([1, 4, 3], "Squeeze(x, zero)", -1, 2),
        ([2, 2, 3], "Reshape(x, rows)", 1, 2),
        ([2, 3], "Concat<axis = 0>(x, x)", 1, 1),
        ([2, 3], "Slice(x, zero, one, zero)", 1, 1),
    ],
)
def test_a_per_axis_input_reaches_the_model_as_its_real_values(shape, move, inner_axis, axis):
    body = f"m = {move} y = DequantizeLinear<axis = {inner_axis}>(m, sv, zv)"
    text, rows = f"(uint8{shape} x) => (float[] y) {{ {body} }}", [-1, 3]
    x = traced(text, rows=rows).inputs[0]
    assert x.axis == axis
    real = 2 * np.random.default_rng(0).integers(0, 20, shape).astype(np.float32)
    floats = build(f"(float{shape} x) => (float[] y) {{ y = {move} }}", **CONSTANTS, rows=rows)
    actual = run(build(text, **CONSTANTS, rows=rows), {"x": x.quantize(real)})
    np.testing.assert_array_equal(actual[0], run(floats, {"x": real})[0])


def test_a_per_axis_output_and_blocks_follow_a_transpose():
    scales = np.float32([[[1, 2], [4, 8], [0.5, 0.25]]])
    for attributes, scale, axis in (("axis = 1", "sv", 0), ("axis = 2, block_size = 2", "k", 1)):
        text = f"""(float[1, 3, 4] x) => (uint8[3, 4, 1] y) {{
            q = QuantizeLinear<{attributes}>(x, {scale}) y = Transpose<perm = [1, 2, 0]>(q) }}"""
        y, real = traced(text, k=scales).outputs[0], np.full((1, 3, 4), 16, np.float32)
        result = run(build(text, 21, 10, **CONSTANTS, k=scales), {"x": real}, optimize=False)[0]
        assert y.axis == axis
        np.testing.assert_array_equal(y.dequantize(result), real.transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("m = Gather<axis = 1>(x, order) y = DequantizeLinear(m, sv, zv)", "rearranges"),
        ("a = DequantizeLinear(x, s, z) b = DequantizeLinear(x, s2, z) y = Add(a, b)", "branches"),
        ("y = Cast<to = 1>(x)", "no fixed scale"),
    ],
)
def test_the_helpers_never_guess(body, message):
    x = traced(f"(uint8[2, 3] x) => (float[2, 3] y) {{ {body} }}", order=[2, 1, 0]).inputs[0]
    with pytest.raises(ModelError, match=message):
        x.quantize(normal(2, 3))


def test_quantize_rounds_and_saturates_as_onnxruntime():
    text = "(float[N] x) => (uint8[N] y) { y = QuantizeLinear(x, k, z) }"
    real = np.float32([*(np.arange(-20, 600) * 0.05), 1e9, -1e9])
    expected = run(build(text, **CONSTANTS, k=0.1), {"x": real})[0]
    np.testing.assert_array_equal(traced(text, k=0.1).outputs[0].quantize(real), expected)


def test_floats_and_token_ids_pass_through_the_helpers():
    io = traced("""(float[2] x, int64[2] ids) => (float[2] y) {
        q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s2, z2) }""")
    assert (io.inputs[0].grids, io.outputs[0].grids) == ([A], [B])
    fed = io.inputs[0].quantize([0.3, 900.0])
    assert fed.dtype == np.float32 and fed.tolist() == np.float32([0.3, 900]).tolist()
    assert io.inputs[1].quantize([5, 7000]).tolist() == [5, 7000]
    assert io.outputs[0].dequantize(fed) is fed


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("scale_type", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("zero_type", [np.int8, np.int16, np.int32, ml_dtypes.int4])
def test_every_storage_of_a_constant(raw, scale_type, zero_type):
    model = build("(float[1, 3] x) => (float[1, 3] y) { y = QuantizeLinear(x, s, z) }")
    for name, array in (("s", np.array([0.5, 3, 8], scale_type)), ("z", np.array([-8, 0, 7]))):
        array = array.astype(zero_type) if name == "z" else array
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        listed = onnx.helper.make_tensor(name, kind, [3], array)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name) if raw else listed)
    expected = Grid(np.dtype(zero_type).name, [0.5, 3, 8], [-8, 0, 7], 1)
    assert io_quantization(model).inputs[0].grids == [expected]


def test_weights_are_not_read(tmp_path):
    text = "(uint8[2] x) => (float[2] y) { r = DequantizeLinear(x, s, z) y = Add(r, big) }"
    onnx.save(build(text, **CONSTANTS, big=np.zeros(2**22, np.float32)), tmp_path / "big.onnx")
    tracemalloc.start()
    grids = io_quant.read(tmp_path / "big.onnx").inputs[0].grids
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert grids == [A] and peak < 2**20


@pytest.fixture
def external(tmp_path):
    text = "(uint8[2] x) => (float[2] y) { y = DequantizeLinear(x, s, z) }"
    path = tmp_path / "model" / "net.onnx"
    path.parent.mkdir()
    model = build(text, s=0.5, z=np.uint8(3))
    onnx.helper.set_model_props(model, {"classes": "cat dog"})
    onnx.save(model, path, save_as_external_data=True, location="net.data", size_threshold=0)
    return path


def test_stamping_keeps_external_data_and_other_metadata(external, tmp_path):
    original = onnx.load(external, load_external_data=False)
    elsewhere = tmp_path / "other" / "copy.onnx"
    for path, options in ((elsewhere, ["-o", elsewhere]), (external, []), (external, [])):
        assert cli("inspect", external, "--stamp", *options).exit_code == 0
        written = onnx.load(path, load_external_data=False)
        assert written.graph == original.graph
        assert [entry.key for entry in written.metadata_props] == ["classes", STAMP_KEY]
        onnx.checker.check_model(path)
        assert io_quantization(path).inputs[0].grids == [A]


def test_stamping_overwrites_no_data_file(external, tmp_path):
    (tmp_path / "net.data").write_text("mine")
    data = external.with_suffix(".data").read_bytes()
    for output in (tmp_path / "copy.onnx", external.with_suffix(".data")):
        assert cli("inspect", external, "--stamp", "-o", output).exit_code == 2
    assert (tmp_path / "net.data").read_text() == "mine"
    assert external.with_suffix(".data").read_bytes() == data


def test_external_data_must_be_in_the_models_folder(external, tmp_path):
    external.with_suffix(".data").rename(tmp_path / "net.data")
    with pytest.raises(QuantlineError, match="missing or cut short"):
        io_quantization(external)
    model = onnx.load(external, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../net.data"
    external.write_bytes(model.SerializeToString())
    with pytest.raises(QuantlineError, match="outside its folder"):
        io_quantization(external)


def test_the_graph_wins_over_a_stale_stamp(tmp_path):
    path = copied(tmp_path)
    cli("inspect", path, "--stamp")
    assert "Warning" not in cli("inspect", path).output
    earlier, model = onnxruntime.InferenceSession(path), onnx.load(path)
    scale = next(tensor for tensor in model.graph.initializer if tensor.name == "scale__11")
    scale.CopyFrom(onnx.numpy_helper.from_array(np.float32(0.5), scale.name))
    onnx.save(model, path)
    sessions = map(onnxruntime.InferenceSession, (path, model.SerializeToString()))
    assert [io_quantization(s).inputs[0].scale for s in (path, model, *sessions)] == [0.5] * 4
    assert "Renew them with --stamp" in cli("inspect", path).output
    cli("inspect", path, "--stamp")  # the file is now another model than `earlier` runs
    assert io_quantization(earlier).inputs[0].scale == TRUE["tiny_int8"]["input"]["scale"]


def test_an_ort_file_needs_a_stamp_that_fits(tmp_path):
    path = copied(tmp_path)
    model = onnx.load(path)
    other = io_quant.stamp_text(io_quant.read(DATA / "tiny_uint8.onnx"))
    for text, message in ((None, "no stamp"), ("{", "damaged"), (other, "other inputs")):
        onnx.helper.set_model_props(model, {STAMP_KEY: text} if text else {})
        onnx.save(model, path)
        with pytest.raises(QuantlineError, match=message):
            io_quantization(as_ort(path))
    assert ".ort format" in cli("inspect", path.with_suffix(".ort")).output


@pytest.mark.parametrize(
    "keys", [{}, {"input_dtype": "uint8", "output_dtype": "int8"}, {"layer_out_dump": True}]
)
def test_our_models_carry_their_scales(project, keys):
    job = project(residual_net(), **keys)
    job.convert()
    found = io_quant.survey(job.quantized)
    assert found.stamp == io_quant.stamp_text(found.interface)
    session, real = as_ort(job.quantized), job.feed(1000)["x"]
    io = quantline.io_quantization(session)
    assert io.inputs[0].scale > 0
    result = io.outputs[0].dequantize(session.run(None, {"x": io.inputs[0].quantize(real)})[0])
    assert sqnr(run(job.model, {"x": real})[0], result) > 20


@pytest.mark.filterwarnings("error")
def test_damaged_files_give_a_clear_error_or_valid_json():
    content, random = (DATA / "tiny_uint8.onnx").read_bytes(), np.random.default_rng(0)
    for length in (0, 1, *random.integers(0, len(content) - 20, 200)):
        with pytest.raises(ModelError, match="not a valid ONNX model"):
            io_quant.read(content[:length])
    refused = 0
    for _ in range(500):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[random.integers(0, len(content), 2)] = random.integers(0, 256, 2)
        try:
            text = io_quant.stamp_text(io_quant.read(damaged.tobytes()))
        except ModelError:
            refused += 1
        else:
            json.loads(text, parse_constant=pytest.fail)
    assert 0 < refused < 500


def test_bad_input_and_odd_names_in_the_terminal(tmp_path):
    (tmp_path / "empty.onnx").touch()
    for name in ("empty.onnx", "absent.onnx", "."):
        result = cli("inspect", tmp_path / name)
        assert result.exit_code == 2 and result.output.startswith("Error: ")
    model = build("(float[N] x) => (float[N] y) { y = Relu(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = "[red]\x1b[2J"
    onnx.save(model, tmp_path / "odd.onnx")
    assert r"Input: [red]\x1b[2J  float32 [N]" in cli("inspect", tmp_path / "odd.onnx").output


def test_a_product_that_spreads_a_plane_over_the_colours_is_no_scale():
    body = "f = Cast<to = 1>(x) y = Mul(f, colours)"
    colours = np.float32([1, 2, 3]).reshape(3, 1, 1)
    for planes, scale in ((1, None), (3, [1, 2, 3])):
        text = f"(uint8[1, {planes}, 4, 4] x) => (float[1, 3, 4, 4] y) {{ {body} }}"
        assert traced(text, colours=colours).inputs[0].scale == scale
