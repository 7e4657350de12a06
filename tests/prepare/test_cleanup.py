import numpy as np
import onnx
import onnx_ir as ir
import pytest

from graphs import batch_norm, build, normal, operators, residual_net, run, sqnr, weight
from projects import photo
from quantline.prepare.simplify import simplified

IMAGE = "(float[1, 4, 6, 6] x) => (float[1, 4, H, W] y)"
CONSTANTS = {
    "w": weight(4, 4, 3, 3),
    "depthwise": weight(4, 1, 3, 3),
    "matrix": weight(4, 4),
    "b": normal(4),
    "channels": 2 + normal(4, 1, 1, scale=0.3),
    "columns": normal(4, seed=1),
    "two": 2.0,
    "border": [0, 0, 1, 2, 0, 0, 0, 1],
    **batch_norm(4),
}
NORM = "gamma, beta, mean, variance"


def prepared_operators(project, model):
    job = project(model, count=2)
    assert not [w for w in job.convert(until="prepare").warnings if "clean-up" in w]
    onnx.checker.check_model(job.optimized, full_check=True)
    assert sqnr(run(model, job.feed(9)), run(job.optimized, job.feed(9))) > 100
    return sorted(operators(job.optimized).elements())


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (f"c = Conv(x, w) y = BatchNormalization(c, {NORM})", "Conv"),
        (f"c = ConvTranspose(x, w, b) y = BatchNormalization(c, {NORM})", "ConvTranspose"),
        ("c = Conv(x, w, b) m = Mul(channels, c) s = Sub(two, m) y = Div(s, two)", "Conv"),
        ("m = Mul(x, channels) a = Add(m, two) y = Conv(a, w)", "Conv"),
        ("m = Mul(x, channels) a = Add(m, channels) y = Conv<group = 4>(a, depthwise)", "Conv"),
        ("k = Mul(w, two) i = Identity(x) y = Conv(i, k)", "Conv"),
        (
            f"c = Conv(x, w) n = BatchNormalization(c, {NORM}) d = Conv(x, w) y = Add(n, d)",
            "Add Conv Conv",
        ),
        ("p = Pad(x, border) y = Conv<pads = [1, 0, 0, 0]>(p, w)", "Conv"),
        ("m = Mul(x, two) a = Add(m, two) y = Conv<pads = [1, 1, 1, 1]>(a, w)", "Add Conv"),
        # None of these may fold.
        ("p = Pad(x, border, two) y = Conv(p, w)", "Conv Pad"),
        ('p = Pad<mode = "reflect">(x, border) y = Conv(p, w)', "Conv Pad"),
        ("a = Add(x, two) y = Conv<pads = [1, 1, 1, 1]>(a, w)", "Add Conv"),
        ("c = Conv(x, w) y = Mul(c, columns)", "Conv Mul"),
        ("c = Conv(x, w) y = Div(two, c)", "Conv Div"),
        ("c = Conv(x, w) m = Mul(c, two) y = Add(m, c)", "Add Conv Mul"),
    ],
)
def test_folding_around_convolutions(project, body, left):
    assert prepared_operators(project, build(f"{IMAGE} {{ {body} }}", **CONSTANTS)) == left.split()


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (
            f"g = Gemm<alpha = 0.5, beta = 2.0>(x, matrix, b) y = BatchNormalization(g, {NORM})",
            "Gemm",
        ),
        ("t = Transpose(matrix) m = MatMul(x, t) a = Add(b, m) y = Mul(a, two)", "Add MatMul"),
    ],
)
def test_folding_around_matrix_products(project, body, left):
    model = build(f"(float[3, 4] x) => (float[3, 4] y) {{ {body} }}", **CONSTANTS)
    assert prepared_operators(project, model) == left.split()


NUMBERS = {"zero": 0.0, "half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "six": 6.0}
NUMBERS |= {"root2": 2**0.5, "sixth": 1 / 6, "k": 0.044715, "r": (2 / np.pi) ** 0.5, "eps": 1e-5}
CLIP = "a = Add(x, three) c = Clip(a, zero, six)"
ERF = "d = Div(x, root2) e = Erf(d) g = Add(e, one)"
TANH = "s = Add(x, q) u = Mul(r, s) t = Tanh(u) g = Add(one, t) h = Mul(half, x) y = Mul(h, g)"
CENTRE = "m = ReduceMean<axes = [-1]>(x) c = Sub(x, m)"
DIVIDE = "v = ReduceMean<axes = [2]>(p) e = Add(v, eps) s = Sqrt(e) n = Div(c, s)"


@pytest.mark.parametrize(
    ("body", "left"),
    [
        (f"{CLIP} m = Mul(x, c) y = Div(m, six)", "HardSwish"),
        (f"{CLIP} m = Mul(c, sixth) y = Mul(m, x)", "HardSwish"),
        (f"{CLIP} m = Mul(x, c) d = Div(m, six) y = Mul(d, two)", "HardSwish Mul"),
        ("g = HardSigmoid<alpha = 0.16666667>(x) y = Mul(g, x)", "HardSwish"),
        (f"{CLIP} y = Div(c, six)", "HardSigmoid"),
        (f"{ERF} m = Mul(x, g) y = Mul(m, half)", "Gelu"),
        (f"{ERF} m = Mul(x, half) y = Mul(g, m)", "Gelu"),
        (f"p = Pow(x, three) q = Mul(p, k) {TANH}", "Gelu"),
        (f"p = Mul(x, x) o = Mul(p, x) q = Mul(k, o) {TANH}", "Gelu"),
        (
            f"{CENTRE} p = Pow(c, two) {DIVIDE} g = Mul(n, gamma) y = Add(g, beta)",
            "LayerNormalization",
        ),
        (f"{CENTRE} p = Mul(c, c) {DIVIDE} y = Mul(gamma, n)", "LayerNormalization"),
        # Near misses stay as they are.
        ("g = HardSigmoid(x) y = Mul(g, x)", "HardSigmoid Mul"),
        ("a = Add(x, two) c = Clip(a, zero, six) y = Mul(x, c)", "Add Clip Mul"),
        (f"{ERF} m = Mul(x, g) y = Add(m, e)", "Add Add Div Erf Mul"),
    ],
)
def test_spelled_out_operators_are_fused(project, body, left):
    model = build(
        f"(float[2, 5, 4] x) => (float[2, 5, 4] y) {{ {body} }}", 13, **NUMBERS, **batch_norm(4)
    )
    fused = ir.to_proto(simplified(ir.from_proto(model), max_opset=20))
    feed = {"x": normal(2, 5, 4, scale=3)}
    assert sorted(operators(fused).elements()) == left.split()
    assert sqnr(run(model, feed), run(fused, feed)) > 100
    prepared_operators(project, model)  # the file has them spelled out again, at its own opset


@pytest.mark.parametrize("opset", [7, 9, 11])
def test_old_exports_convert(project, opset):
    model = build(
        "(float[1, 4, 6, 6] x) => (float[1, 4, 4, 4] y) "
        "{ c = Conv(x, w, b) r = Relu(c) y = Softmax<axis = 2>(r) }",
        opset,
        ir_version=3,
        b=normal(4),
    )
    model.graph.input.append(onnx.helper.make_tensor_value_info("b", onnx.TensorProto.FLOAT, [4]))
    value = onnx.numpy_helper.from_array(CONSTANTS["w"])
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=value))
    for node in model.graph.node:
        node.name = ""
    onnx.helper.set_model_props(model, {"classes": "cat dog"})
    job = project(model, lambda seed: {"x": normal(1, 4, 6, 6, seed=seed)})
    job.convert()
    written = onnx.load(job.quantized)
    assert [value.name for value in written.graph.input] == ["x"]
    assert {item.key: item.value for item in written.metadata_props}["classes"] == "cat dog"
    assert "Conv_1" in job.precisions()
    assert job.sqnr() > 25


@pytest.mark.parametrize(("keys", "batch"), [({}, "N"), ({"input_shape": "1x3x16x16"}, 1)])
def test_axes_stay_dynamic_unless_fixed(project, keys, batch):
    job = project(residual_net(), **keys)
    job.convert(until="quantize")
    graph = onnx.load(job.quantized).graph
    for value in (graph.input[0], graph.output[0]):
        axis = value.type.tensor_type.shape.dim[0]
        assert (axis.dim_param or axis.dim_value) == batch


@pytest.mark.parametrize("runtime_type", ["rgb", "bgr"])
@pytest.mark.parametrize("runtime_layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("train_layout", ["NCHW", "NHWC"])
def test_the_model_normalizes_camera_pixels_itself(
    project, train_layout, runtime_layout, runtime_type
):
    def laid_out(image, layout):
        return (image.transpose(2, 0, 1) if layout == "NCHW" else image)[None].copy()

    shape, order = (
        ("3, 24, 32", "0, 1, 2, 3") if train_layout == "NCHW" else ("24, 32, 3", "0, 3, 1, 2")
    )
    model = build(
        f"(float[1, {shape}] x) => (float[1, 8, 24, 32] y) "
        f"{{ t = Transpose<perm = [{order}]>(x) y = Conv<pads = [1, 1, 1, 1]>(t, w) }}",
        w=weight(8, 3, 3, 3),
    )
    job = project(
        model,
        lambda seed: {"x": laid_out(photo(seed), train_layout)},
        input_type_train="rgb",
        input_type_rt=runtime_type,
        input_layout_rt=runtime_layout,
        mean_value="120 100 60",
        std_value="60 50 30",
    )
    job.convert(until="quantize")
    rgb = photo(99)
    normalized = np.float32((rgb - [120, 100, 60]) / [60, 50, 30])
    expected = run(model, {"x": laid_out(normalized, train_layout)})
    camera = {"x": laid_out(rgb if runtime_type == "rgb" else rgb[:, :, ::-1], runtime_layout)}
    for path in (job.output / "model_original_float_model.onnx", job.optimized):
        np.testing.assert_allclose(run(path, camera), expected, atol=1e-4)
    assert sqnr(expected, run(job.quantized, camera)) > 30


def test_a_clean_up_that_changes_the_outputs_is_dropped(project, monkeypatch):
    def faulty(model, *_):
        model = model.clone()
        next(node for node in model.graph if node.op_type == "Relu").op_type = "Abs"
        return model

    monkeypatch.setattr("quantline.workflow.cleanup.simplified", faulty)
    job = project(residual_net())
    assert any("clean-up" in warning for warning in job.convert().warnings)
    assert job.sqnr() > 25


def test_external_weights_are_found_from_any_folder(project):
    job = project(residual_net())
    onnx.save(residual_net(), job.model_path, save_as_external_data=True, location="weights.bin")
    assert job.convert().report.sizes.ratio < 0.4
    (job.folder / "weights.bin").unlink()
    assert job.sqnr() > 25


@pytest.mark.parametrize(
    ("mask", "left"),
    [
        (np.zeros((1, 6, 6)), ""),
        (np.zeros((3, 6, 6)), "Add"),  # it widens the scores
        (np.tri(6) * 9 - 9, "Add"),
        (np.where(np.tri(6, k=-1), 0, -np.inf), "Add IsNaN Where"),  # the first row is empty
    ],
)
def test_masking_that_does_nothing_is_removed(project, mask, left):
    model = build(
        """(float[1, 6, 4] x) => (float[N, 6, 4] y) {
            keys = Transpose<perm = [0, 2, 1]>(x)
            scores = MatMul(x, keys)
            masked = Add(scores, mask)
            shares = Softmax(masked)
            empty = IsNaN(shares)
            safe = Where(empty, zero, shares)
            y = MatMul(safe, x)
        }""",
        mask=mask.astype(np.float32),
        zero=0.0,
    )
    assert prepared_operators(project, model) == sorted(
        f"MatMul MatMul Softmax Transpose {left}".split()
    )
