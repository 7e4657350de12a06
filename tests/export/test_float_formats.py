"""Float formats that a config asks for."""

import numpy as np
import onnx
import pytest

from graphs import build, normal, reference, residual_net, run, sqnr, stored, weight


@pytest.mark.parametrize(
    ("precision", "name", "size", "decibels"),
    [("bf16", "bfloat16", 0.55, 38), ("bfp16", "bfp16", 1.2, 32), ("fp16", "float16", 0.55, 55)],
)
def test_the_config_asks_for_a_float_format(project, precision, name, size, decibels):
    job = project(residual_net(), precision=precision, exclude="stem", calibration_type="kl")
    result = job.convert()
    assert (result.verdict, result.report.integer_mac_share) == ("good", 0)
    assert result.report.sizes.ratio < size
    assert [job.precisions()[node] for node in ("stem", "inner")] == ["float32", name]
    assert decibels < job.sqnr() < 90
    assert result.report.outputs[0].sqnr_db == pytest.approx(job.sqnr(), abs=2)
    assert any(
        f"calibration_type: no effect, because precision is {precision}" in w
        for w in result.warnings
    )


def test_fp16_in_the_config_judges_overflow_on_the_samples(project):
    model = build(
        """(float[2, 16] x) => (float[2, 16] y) {
            loud = MatMul(x, w1)
            bent = Softsign(loud)
            y = MatMul(bent, w2)
        }""",
        w1=weight(16, 16) * 1000,
        w2=weight(16, 16, seed=1),
    )
    job = project(model, lambda seed: {"x": 100 * normal(2, 16, seed=seed)}, precision="fp16")
    job.convert()
    assert job.precisions() == {"loud": "float32", "bent": "float32", "y": "float16"}
    assert (
        sqnr(run(model, job.feed(99))[0], reference(onnx.load(job.quantized), job.feed(99))[0]) > 55
    )


def test_the_pipeline_widens_a_float16_model_and_keeps_its_interface(project):
    model = build(
        """(float16[2, 16] x) => (float16[2, 16] y) {
            loud = MatMul(x, w1)
            y = MatMul(loud, w2)
        }""",
        w1=np.float16(weight(16, 16) * 1000),
        w2=np.float16(weight(16, 16, seed=1) / 1000),
    )
    job = project(
        model, lambda seed: {"x": np.float16(100 * normal(2, 16, seed=seed))}, target="arm"
    )
    assert job.convert().verdict == "good"
    x, constants = job.feed(99)["x"], stored(model)
    (y,) = run(job.quantized, {"x": x})
    assert y.dtype == np.float16
    assert sqnr(np.float32(x) @ np.float32(constants["w1"]) @ np.float32(constants["w2"]), y) > 25
