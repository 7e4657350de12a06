"""GPTQ, its Hessian's inputs and bias correction, each against a plain computation."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from graphs import build, normal, run, sqnr, stored, weight
from quantline.calibrate.hessian import Hessian, draw_inputs
from quantline.graph.layers import find_layers
from quantline.quantize.gptq import round_gptq
from quantline.quantize.weights import WeightFormat, round_nearest, with_corrected_bias

RANDOM = np.random.default_rng(0)


def conv(attributes, w, shape="1, 4, 7, 6"):
    output = ", ".join("ABCDE"[: w.ndim])
    text = f"(float[{shape}] x) => (float[{output}] y) {{ y = Conv{attributes}(x, w) }}"
    model = build(text, w=w)
    return model, find_layers(ir.from_proto(model))["y"]


@pytest.mark.parametrize(
    ("attributes", "w", "shape"),
    [
        ("<pads = [1, 0, 2, 1], strides = [2, 1]>", (6, 4, 3, 2), (2, 4, 7, 6)),
        ("<dilations = [2, 1], group = 2>", (6, 2, 3, 3), (1, 4, 7, 6)),
        ('<auto_pad = "SAME_LOWER", strides = [2, 2]>', (6, 4, 2, 3), (1, 4, 7, 6)),
        ('<auto_pad = "SAME_UPPER", group = 4>', (4, 1, 4), (1, 4, 9)),
    ],
)
def test_the_hessians_input_vectors_times_the_rows_are_the_convolution(attributes, w, shape):
    model, layer = conv(attributes, normal(*w), ", ".join(map(str, shape)))
    x = normal(*shape)
    patches = draw_inputs(layer, x, 10_000, RANDOM)
    products = layer.weight.reshape(layer.groups, -1, patches.shape[1]) @ patches
    expected = np.moveaxis(run(model, {"x": x})[0], 1, 0).reshape(w[0], -1)
    np.testing.assert_allclose(np.sort(products.reshape(w[0], -1)), np.sort(expected), atol=1e-4)


@pytest.mark.parametrize(("groups", "channels"), [(1, 16), (16, 16), (1, 160)])
def test_gptq_beats_bias_correction_which_beats_nearest_rounding(groups, channels):
    def image(seed):  # neighbouring pixels are alike, and the mean is not 0
        return 2 + normal(1, channels, 1, 1, seed=seed) + normal(1, channels, 8, 8, seed=seed) / 4

    model, layer = conv(
        f"<group = {groups}>", weight(16, channels // groups, 3, 3), f"1, {channels}, 8, 8"
    )
    hessian = Hessian.empty(layer)
    for seed in range(300):
        hessian.add(draw_inputs(layer, image(seed), 16, RANDOM))
    form = WeightFormat(limit_pairs=True)
    scale = form.scales(layer.rows())
    nearest = round_nearest(layer.rows(), scale, form, layer.bias)
    corrected = with_corrected_bias(layer, nearest, np.full(channels, 2.0))
    gptq = round_gptq(layer, scale, hessian, np.ones(channels), form)
    assert np.abs(gptq.rows[:, :-1:2].astype(int) + gptq.rows[:, 1::2]).max() <= 128

    def accuracy(rounded):
        twin, _ = conv(
            f"<group = {groups}>", layer.from_rows(rounded.real_rows()), f"1, {channels}, 8, 8"
        )
        bias = 0 if rounded.bias is None else rounded.bias[:, None, None]
        feeds = [{"x": image(seed)} for seed in range(1000, 1008)]
        return sqnr([run(model, f)[0] for f in feeds], [run(twin, f)[0] + bias for f in feeds])

    assert accuracy(nearest) + 3 < accuracy(corrected) < accuracy(gptq) - 2


def test_gptq_can_leave_the_bias_alone(project):
    config = {"model_config": {"weight": {"bias_correction": False}}}
    text = "(float[8, 64] x) => (float[8, 16] y) { y = Gemm(x, w, b) }"
    model = build(text, w=weight(64, 16), b=normal(16))
    job = project(model, target="tensorrt", quant_config=config, effort="default")
    job.convert()
    plan = job.read("plan")
    plan["choices"]["compensate"] = True
    (job.folder / "saved.json").write_text(json.dumps(plan))
    job.configure(plan="saved.json", quant_config=None, effort=None)
    job.convert()
    biases = [a for a in stored(onnx.load(job.quantized)).values() if a.shape == (16,)]
    assert any(np.array_equal(bias, normal(16)) for bias in biases)


def test_a_filter_bank_gets_no_negative_weight_or_bias(project):
    bank = np.maximum(0, 1 - abs(np.arange(64)[:, None] - np.linspace(2, 61, 16)) / 4.3)
    text = "(float[8, 64] x) => (float[8, 16] y) { y = Gemm(x, w) }"

    def spectra(seed):
        return {"x": np.exp(normal(8, 1, seed=seed) + normal(8, 64, seed=seed) / 4)}

    job = project(build(text, w=bank.astype(np.float32)), spectra, effort="default")
    job.convert()
    assert job.read("plan")["choices"]["compensate"]
    arrays = stored(onnx.load(job.quantized)).values()
    assert any(a.dtype == np.int8 and a.size == bank.size for a in arrays)
    assert min(a.min() for a in arrays) >= 0
