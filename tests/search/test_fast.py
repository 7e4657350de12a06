"""`effort: fast`, judged on new samples against the float model."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphs import build, normal, weight
from planted import chain
from quantline.search.bisection import first_near

MAP = "float[1, 16, 12, 12]"
SPREAD = np.geomspace(1, 300, 16, dtype=np.float32).reshape(16, 1, 1, 1)


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    monkeypatch.delattr("quantline.search.timings.Timings.slowdown")


def transformer_block():
    return build(
        """(float[1, 24, 64] x) => (float[1, 24, 64] y) {
            s = Mul(x, loud)
            n = LayerNormalization(s, gamma)
            q = MatMul(n, wq)
            k = MatMul(n, wk)
            t = Transpose<perm = [0, 2, 1]>(k)
            p = MatMul(q, t)
            a = Softmax(p)
            v = MatMul(n, wv)
            o = MatMul(a, v)
            y = MatMul(o, wo)
        }""",
        loud=np.float32([100] + [1] * 63),
        gamma=np.ones(64, np.float32),
        **{
            name: weight(64, 64, seed=seed) * np.float32([0.01] + [0.5] * 63)[:, None]
            for seed, name in enumerate(("wq", "wk", "wv", "wo"))
        },
    )


def test_a_transformer_is_smoothed_and_dynamic(project):
    job = project(transformer_block())
    job.convert()
    choices = job.read("plan")["choices"]
    assert ("n" in choices["equalized"], job.precisions()["v"]) == (True, "dynamic")
    assert job.sqnr() > 23


def test_static_ranges_stay_if_they_were_asked_for(project):
    job = project(transformer_block(), quant_type="static")
    job.convert()
    assert "dynamic" not in job.precisions().values()


@pytest.mark.parametrize("activation", ["Relu", "HardSwish"])
def test_a_depthwise_block_is_equalized_and_stays_in_integers(project, activation):
    model = build(
        f"({MAP} x) => ({MAP} y) {{ c = Conv(x, w) r = {activation}(c) "
        "d = Conv<group = 16, pads = [1, 1, 1, 1]>(r, k) y = Conv(d, v) }",
        w=weight(16, 16, 1, 1) * SPREAD / 150,
        k=weight(16, 1, 3, 3) / SPREAD * 150,
        v=weight(16, 16, 1, 1, seed=1),
    )
    job = project(model)
    assert job.convert().report.integer_mac_share == 1
    assert job.sqnr() > 23


def test_a_fault_that_no_rule_knows_goes_to_float(project):
    job = project(chain("result"), target="arm")
    report = job.convert().report
    assert (report.verdict, job.sqnr() > 23) == ("good", True)
    assert report.integer_mac_share >= 0.6


def test_the_noise_that_a_deep_chain_sums_up_is_bounded(project):
    blocks = 60
    body = "".join(
        f" c{n} = Conv(t{n}, w{n}) r{n} = Relu(c{n}) t{n + 1} = Add(t{n}, r{n})"
        for n in range(blocks)
    )
    weights = {f"w{n}": normal(16, 16, 1, 1, seed=n, scale=0.004) for n in range(blocks)}
    job = project(build(f"({MAP} t0) => ({MAP} t{blocks}) {{{body}}}", **weights), target="arm")
    report = job.convert().report
    assert any(step.name.startswith("float for") for step in report.search)
    assert (report.verdict, job.sqnr() > 21) == ("good", True)


@given(st.integers(1, 40), st.data())
def test_a_search_from_a_guess_finds_the_first_that_holds(count, data):
    guess, first = data.draw(st.integers(0, count - 1)), data.draw(st.integers(0, count + 1))
    asked = []
    found = first_near(count, guess, lambda n: asked.append(n) or n >= first)
    assert found == min(first, count - 1)
    assert first != guess or first == count - 1 or len(asked) <= 2
