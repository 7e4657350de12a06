"""The float form of a quantized model, against the float model that it was made from."""

import onnx
import onnx_ir as ir
import pytest
from onnxruntime import quantization

from graphs import build, normal, operators, residual_net, run, sqnr, weight
from projects import random_feed
from quantline.graph.float_form import float_form
from quantline.graph.io import load_model
from quantline.graph.standardize import standardize


def layers():
    return build(
        """(float[4, 64] x) => (float[4, 32] y) {
            first = MatMul(x, w1)
            active = Relu(first)
            y = Gemm(active, w2, bias)
        }""",
        w1=weight(64, 64),
        w2=weight(64, 32),
        bias=normal(32),
    )


def float_form_of(path):
    model = load_model(path)
    standardize(model)
    return ir.to_proto(float_form(model))


def assert_like(form, model, least_db):
    onnx.checker.check_model(form, full_check=True)
    assert not [kind for kind in operators(form) if "uantize" in kind or "Integer" in kind]
    feed = random_feed(model, 99)
    assert sqnr(run(model, feed), run(form, feed)) > least_db


@pytest.mark.parametrize(
    ("make", "keys", "least_db"),
    [
        (residual_net, {"target": "cpu"}, 30),
        (residual_net, {"target": "arm"}, 30),
        (layers, {"quant_type": "dynamic"}, 30),
        (layers, {"weight_dtype": "int4"}, 12),
    ],
)
def test_our_models_get_their_layers_back(project, make, keys, least_db):
    job = project(make(), count=8, **keys)
    form = float_form_of(job.convert(until="quantize").model_path)
    assert_like(form, job.model, least_db)
    assert operators(form)["Relu"] <= operators(job.model)["Relu"]  # one more would cost time


@pytest.mark.parametrize("make", [residual_net, layers])
def test_onnxruntimes_dynamic_models_get_their_layers_back(tmp_path, make):
    onnx.save(make(), tmp_path / "float.onnx")
    quantization.quantize_dynamic(tmp_path / "float.onnx", tmp_path / "int8.onnx")
    assert_like(float_form_of(tmp_path / "int8.onnx"), make(), 25)
