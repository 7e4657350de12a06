"""Layers whose values decide an If or a Loop."""

import warnings

import pytest

import quantline
from graphs import build, normal, run, sqnr, weight

BRANCH = """(float[1, 64] x) => (float[1, 64] y) {
    gate = MatMul(x, w1)
    mean = ReduceMean<keepdims = 0>(gate)
    is_high = Greater(mean, zero)
    y = If(is_high) <
        then_branch = high () => (float[1, 64] a) { [inner] a = MatMul(x, w2) },
        else_branch = low () => (float[1, 64] b) { b = Identity(x) }>
}"""
LOOP = """(float[1, 64] x) => (float[1, 64] y) {
    y = Loop(turns, going, x) <body = turn (int64 n, bool on, float[1, 64] last)
        => (bool again, float[1, 64] next) {
        mean = ReduceMean<keepdims = 0>(last)
        again = Greater(mean, zero)
        [inner] next = MatMul(last, w2)
    }>
}"""


def branching(width=8):
    return build(BRANCH, w1=weight(64, width), w2=weight(64, 64), zero=0.0)


def test_a_cheap_layer_that_picks_the_branch_stays_float(project):
    job = project(branching())
    job.convert()
    precisions = job.precisions()
    assert precisions["gate"] == "float32"
    assert precisions["y::then_branch::inner"].startswith("int8")
    assert not any("The condition" in text for text in job.read("report")["warnings"])


def test_a_costly_one_is_quantized_with_a_warning(project):
    job = project(branching(2048))
    job.convert()
    assert job.precisions()["gate"] != "float32"
    assert any("The condition of y depends" in text for text in job.read("report")["warnings"])


def test_a_layer_may_decide_a_later_turn(project):
    job = project(build(LOOP, w2=weight(64, 64), zero=0.0, turns=4, going=True))
    job.convert()
    assert job.precisions()["y::body::inner"] == "float32"


@pytest.mark.parametrize("is_calibrated", [True, False])
def test_the_api_reaches_bodies(is_calibrated, tmp_path):
    model, feeds = quantline.from_onnx(branching()), [normal(1, 64, seed=n) for n in range(36)]
    with warnings.catch_warnings(action="ignore"):
        if is_calibrated:
            model.calibrate(feeds)
        model.quantize(effort="fast")
    model.save(path := tmp_path / "model.onnx")
    expected, actual = ([run(m, {"x": x})[0] for x in feeds] for m in (branching(), path))
    assert 25 < sqnr(expected, actual) < 80
