"""Where 8-bit weights stand between a model and the default aim."""

import re

import numpy as np

from graphs import build, normal, weight

ANGLES = 2 * np.pi * np.arange(64) * np.arange(128)[:, None] / 128
WAVES = {
    name: (wave(ANGLES) * np.hanning(128)[:, None]).astype(np.float32)
    for name, wave in (("cosines", np.cos), ("sines", np.sin))
}


def tones(seed):
    pitches = np.random.default_rng(seed).uniform(0.1, 1, (8, 1))
    noise = normal(8, 128, seed=seed, scale=1e-4)
    return {"x": np.sin(np.arange(128) * pitches).astype(np.float32) + noise}


def spectrum_net(compression):
    body = f"""re = MatMul(x, cosines) im = MatMul(x, sines) a = Mul(re, re) b = Mul(im, im)
        power = Add(a, b) safe = Add(power, least) level = {compression} y = MatMul(level, w)"""
    constants = {"least": 1e-6, "w": weight(64, 8), "exponent": -0.05, **WAVES}
    return build(f"(float[8, 128] x) => (float[8, 8] y) {{ {body} }}", **constants)


def test_a_front_end_before_a_log_stays_accurate(project):
    job = project(spectrum_net("Log(safe)"), tones, count=12, target="arm")
    assert not any("missed its aim" in warning for warning in job.convert().warnings)
    assert job.sqnr() > 30
    assert job.precisions()["y"] != "float32"


def test_a_missed_aim_is_told_with_a_key_that_reaches_it(project):
    job = project(spectrum_net("Pow(safe, exponent)"), tones, 12, target="arm", effort="default")
    result = job.convert()
    (warning,) = (text for text in result.warnings if "missed its aim of 25.5 dB" in text)
    assert "of the float size" in warning
    assert not any("to reach 25.5" in node.reason for node in result.report.nodes)
    assert job.sqnr() < 25.5
    job.configure(min_sqnr_db=float(re.search(r"min_sqnr_db: ([\d.]+)", warning)[1]))
    assert job.convert().ok
    assert job.sqnr() > 25.5
