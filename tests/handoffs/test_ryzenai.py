"""The rewrites and bounds of Quark's XINT8 scheme."""

import numpy as np
import onnx
import pytest

from graphs import build, normal, operators, stored, weight
from projects import cli


def between_layers(body, side=7, **constants):
    return build(
        f"""(float[1, 4, {side}, {side}] x) => (y) {{
            c = Conv(x, w, b) {body} y = Conv(act, v)
        }}""",
        **{"w": weight(8, 4, 1, 1), "b": normal(8), "v": weight(4, 8, 1, 1)} | constants,
    )


def only(model, op_type):
    (node,) = (node for node in model.graph.node if node.op_type == op_type)
    return node


def position(model, tensor):
    """Return p, for the scale 2⁻ᵖ of the Q or DQ node that reads or makes the tensor."""
    pairs = (n for n in model.graph.node if n.op_type.endswith("izeLinear"))
    node = next(n for n in pairs if tensor in (n.input[0], n.output[0]))
    return -np.log2(stored(model)[node.input[1]]).item()


def factor_behind(model, op_type):
    (mul,) = (node for node in model.graph.node if only(model, op_type).output[0] in node.input)
    return stored(model)[mul.input[1]].item()


@pytest.mark.parametrize(
    ("body", "least_db"), [("act = HardSwish(c)", 28), ("g = Sigmoid(c) act = Mul(c, g)", 17)]
)
def test_a_swish_is_a_product_with_the_npus_hard_sigmoid(project, unmended, body, least_db):
    job = project(between_layers(body), target="ryzenai")
    assert job.convert().report.violations == []
    model = onnx.load(job.quantized)
    assert not {"Sigmoid", "HardSwish"} & set(operators(model))
    assert factor_behind(model, "HardSigmoid") == pytest.approx(6 * 2731 / 16384)
    assert job.sqnr() > least_db


def test_the_search_keeps_the_sigmoid_where_the_npus_form_costs_too_much(project):
    model = between_layers("g = Sigmoid(c) act = Mul(c, g)")
    job = project(model, target="ryzenai", effort="default", min_sqnr_db=30)
    assert job.convert().ok
    assert (job.precisions()["g"], job.sqnr() > 29) == ("float32", True)


def test_a_sigmoid_that_gives_scores_stays_exact(project):
    model = build("(float[1, 8] x) => (y) { c = MatMul(x, w) y = Sigmoid(c) }", w=weight(8, 8))
    job = project(model, target="ryzenai")
    job.convert()
    assert operators(job.quantized)["Sigmoid"] == 1


@pytest.mark.parametrize(
    ("body", "side", "op_type", "factor"),
    [
        ("act = GlobalAveragePool(c)", 7, "GlobalAveragePool", 1029 / 1024),
        ("act = AveragePool<kernel_shape = [3, 3]>(c)", 7, "AveragePool", 63 / 64),
        ("act = ReduceMean<axes = [2]>(c)", 10, "ReduceMean", 10 * 102 / 1024),
    ],
)
def test_a_mean_gets_the_factor_of_the_npus_division(
    project, unmended, body, side, op_type, factor
):
    job = project(between_layers(body, side), target="ryzenai")
    assert job.convert().report.violations == []
    assert factor_behind(onnx.load(job.quantized), op_type) == pytest.approx(factor)


def test_a_leaky_relu_has_a_slope_in_256ths_and_bounds_the_bias_before_it(project, unmended):
    model = between_layers("act = LeakyRelu<alpha = 0.1>(c)", b=normal(8, scale=1e-5))
    job = project(model, target="ryzenai")
    assert job.convert().report.violations == []
    model = onnx.load(job.quantized)
    assert only(model, "LeakyRelu").attribute[0].f == 26 / 256
    source, weights, bias = (position(model, name) for name in named(model, "c").input)
    assert source + weights - bias >= 0


def named(model, name):
    return next(node for node in model.graph.node if node.name == name)


def test_the_shift_of_a_swish_is_bounded_and_checked(project, unmended):
    job = project(between_layers("act = HardSwish(c)"), target="ryzenai")
    job.convert()
    model = onnx.load(job.quantized)
    (scale,) = (tensor for tensor in model.graph.initializer if tensor.name == "act_scale")
    coarse = stored(model)["act_scale"] * np.float32(2**10)  # a plain Mul could take that
    scale.CopyFrom(onnx.numpy_helper.from_array(coarse, scale.name))
    onnx.save(model, job.quantized)
    result = cli("check", job.quantized, "--target", "ryzenai")
    assert "act: the shift to its result must be from 0 to 15" in result.output
