"""QAT import: `calibration_type: load` keeps the scales that a model was trained with."""

import numpy as np
import onnx
import pytest

from graphs import (
    batch_norm,
    build,
    normal,
    residual_net,
    run,
    sqnr,
    stored,
    weight,
)
from quantline import QuantlineError


def qat_net(opset=17):
    scales = (np.abs(weight(8, 4, 3, 3)).max(axis=(1, 2, 3)) / 100).astype(np.float32)
    return build(
        """(float[1, 4, 8, 8] x) => (float[1, 5, 8, 8] y) {
            xq = QuantizeLinear(x, sx, zero)
            xr = DequantizeLinear(xq, sx, zero)
            wq = QuantizeLinear<axis = 0>(w, sw, zeros)
            wr = DequantizeLinear<axis = 0>(wq, sw, zeros)
            first = Conv<pads = [1, 1, 1, 1]>(xr, wr, b)
            act = Relu(first)
            aq = QuantizeLinear(act, sa, zero)
            ar = DequantizeLinear(aq, sa, zero)
            vr = DequantizeLinear(v, sv, zero)
            y = Conv(ar, vr)
        }""",
        sx=0.0125,  # clips, as calibration would not
        sa=0.021,
        sv=0.011,
        sw=scales,
        zero=np.int8(0),
        zeros=np.zeros(8, np.int8),
        w=weight(8, 4, 3, 3),
        b=normal(8, scale=0.1),
        v=np.random.default_rng(0).integers(-128, 60, (5, 8, 1, 1), np.int8),
    )


def test_qat_import_keeps_the_scales_and_integers(bpu):
    job = bpu(qat_net(), calibration_type="load")
    job.convert()
    tensors = job.read("plan")["tensors"]
    assert {
        name: round(t["scale"], 6) for name, t in tensors.items() if t["source"] == "loaded"
    } == {"x": 0.0125, "act": 0.021}
    written = [a for a in stored(onnx.load(job.quantized)).values() if a.shape == (5, 8, 1, 1)]
    np.testing.assert_array_equal(written, [stored(job.model)["v"]])
    feed = job.feed(50)
    assert (
        sqnr(run(job.model, feed, optimize=False)[0], run(job.quantized, feed, optimize=False)[0])
        > 50
    )


def test_qat_import_needs_no_samples_but_then_verifies_nothing(project):
    job = project(qat_net(), calibration_type="load", cal_data_dir=None)
    assert job.convert().verdict == "unverified"
    assert job.read("plan")["tensors"]["x"]["zero_point"] == 128


def test_a_quantized_model_needs_load_and_load_needs_one(project):
    with pytest.raises(QuantlineError, match=r"already quantized.*calibration_type: load"):
        project(qat_net()).convert()
    with pytest.raises(QuantlineError, match="has no Q/DQ pairs"):
        project(residual_net(), calibration_type="load").convert()


def test_qat_import_restores_a_clamp_that_a_grid_implies_and_compares_with_the_qat_model(bpu):
    model = build(
        """(float[1, 4, 8, 8] x) => (float[1, 5, 8, 8] y) {
            norm = BatchNormalization(x, gamma, beta, mean, variance)
            q = QuantizeLinear(norm, scale, zero)
            r = DequantizeLinear(q, scale, zero)
            y = Conv(r, w)
        }""",
        scale=0.02,
        zero=np.uint8(0),
        w=weight(5, 4, 1, 1),
        **batch_norm(4),
    )
    job = bpu(model, calibration_type="load")
    report = job.convert().report
    assert job.sqnr() > 25
    assert report.outputs[0].sqnr_db == pytest.approx(job.sqnr(), abs=1.5)


@pytest.mark.parametrize(
    ("keys", "anew"),
    [
        ({"target": "arm"}, 0),
        ({"target": "arm", "weight_granularity": "tensor"}, 1),
        ({"target": "tflite"}, 1),  # -128
        ({"target": "cpu-avx2"}, 2),
        ({"target": "ryzenai"}, 2),
    ],
)
def test_qat_weights_that_break_a_rule_are_rounded_anew(project, keys, anew):
    model = qat_net()
    assert stored(model)["v"].min() <= -120
    v = next(tensor for tensor in model.graph.initializer if tensor.name == "v")
    v.raw_data = b"\x80" + stored(model)["v"].tobytes()[1:]
    v.ClearField("int32_data")
    report = project(model, calibration_type="load", **keys).convert().report
    assert report.violations == []
    counts = [int(warning.split()[0]) for warning in report.warnings if "rounded anew" in warning]
    assert sum(counts) == anew
