"""The key `input_values`, and scalar inputs."""

import numpy as np
import onnx
import pytest

from graphs import all_operators, build, large_tensors, normal, run, sqnr, weight
from quantline import QuantlineError


def by_rate():
    return build(
        """(float[4, 32] x, int64 sr, float[2] gains) => (float[4, 2] y) {
            is_wide = Equal(sr, wide)
            bands = If(is_wide) <
                then_branch = a () => (float[4, 32] one) { [wide] one = MatMul(x, w1) },
                else_branch = b () => (float[4, 32] two) { [narrow] two = MatMul(x, w2) }
            >
            act = Relu(bands)
            scores = MatMul(act, w3)
            y = Mul(scores, gains)
        }""",
        wide=np.int64(16000),
        w1=weight(32, 32),
        w2=weight(32, 32, seed=1),
        w3=weight(32, 2),
    )


def only_x(seed):
    return {"x": normal(4, 32, seed=seed)}


def at(*rates):
    def feed(seed):
        return only_x(seed) | {"sr": np.array(rates[seed % len(rates)]), "gains": normal(2)}

    return feed


@pytest.mark.parametrize(("rate", "gains"), [(16000, 2), (8000, [1, -3])])
def test_a_value_is_folded_in_with_the_branch_that_it_picks(project, rate, gains):
    job = project(by_rate(), only_x, 8, target="arm", input_values={"sr": rate, "gains": gains})
    report = job.convert().report
    assert [value.name for value in onnx.load(job.quantized).graph.input] == ["x"]
    assert "If" not in all_operators(job.quantized)
    assert large_tensors(job.quantized, 32 * 32) == {"int8": 1}
    assert (report.verdict, report.integer_mac_share > 0.9) == ("good", True)
    whole = only_x(0) | {"sr": np.array(rate), "gains": np.float32(gains) * np.ones(2, "f")}
    assert sqnr(run(job.model, whole), run(job.quantized, only_x(0))) > 25


@pytest.mark.parametrize(("rates", "count"), [((16000,), 1), ((16000, 8000), 0)])
def test_the_key_is_suggested_for_a_steady_input_that_picks_a_branch(project, rates, count):
    job = project(by_rate(), at(*rates), 8, target="arm", input_shape="4x32; scalar; 2")
    suggestions = [text for text in job.convert().report.warnings if "input_values" in text]
    assert ['`input_values: {"sr": 16000}`' in text for text in suggestions] == [True] * count
    assert job.sqnr() > 25


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"input_values": {"srr": 1}}, "input_values: .*no input 'srr'. Did you mean.*sr"),
        ({"input_values": {"sr": 0.5}}, "input_values: 'sr' takes int64, which cannot hold 0.5"),
        ({"input_values": {"sr": 1e30}}, "'sr' takes int64, which cannot hold"),
        ({"input_values": {"gains": 1e40}}, "'gains' takes float32, which cannot hold"),
        ({"input_values": {"sr": "fast"}}, "input_values: 'fast' is not a number"),
        ({"input_values": {"gains": [1, 2, 3]}}, "'gains' is 2, and its value is 3"),
        ({"input_values": {"gains": [[1], [2, 3]]}}, "is no array"),
        ({"input_values": 16000}, "input_values: .*{sr: 16000}"),
        ({"input_values": {"x": 0, "sr": 1, "gains": 1}}, "input_values: no input is left"),
        ({"input_shape": "scalar; scalar; 2"}, "input_shape: .*'x'"),
    ],
)
def test_a_bad_value_is_refused(project, keys, message):
    with pytest.raises(QuantlineError, match=message):
        project(by_rate(), at(16000), 2, **keys).convert()
