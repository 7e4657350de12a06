import numpy as np
import onnx
import pytest

from graphs import batch_norm, build, normal, operators, residual_net, run, sqnr, weight
from projects import photo

IMAGE = "(float[1, 4, 6, 6] x) => (float[1, 4, H, W] y)"
CONSTANTS = {
    "w": weight(4, 4, 3, 3),
    "depthwise": weight(4, 1, 3, 3),
    "matrix": weight(4, 4),
    "b": normal(4),
    "channels": 2 + normal(4, 1, 1, scale=0.3),
    "columns": normal(4, seed=1),
    "two": 2.0,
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
        # None of these may fold.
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

    monkeypatch.setattr("quantline.stages.prepare.simplified", faulty)
    job = project(residual_net())
    assert any("clean-up" in warning for warning in job.convert().warnings)
    assert job.sqnr() > 25


def test_external_weights_are_found_from_any_folder(project):
    job = project(residual_net())
    onnx.save(residual_net(), job.model_path, save_as_external_data=True, location="weights.bin")
    assert job.convert().report.sizes.ratio < 0.4
    (job.folder / "weights.bin").unlink()
    assert job.sqnr() > 25
