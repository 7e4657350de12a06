"""LSTM, GRU and RNN, against onnxruntime's float layers."""

import onnx
import pytest

from graphs import all_operators, graphs_in, large_tensors, run, sqnr
from streams import recurrent_layer

INTEGERS = {"run_on_bpu": "layer"}
BOTH_WAYS, BACKWARD = ', direction = "bidirectional"', ', direction = "reverse"'


def worst_db(job, path):
    feed = job.feed(1000)
    return min(map(sqnr, run(job.model, feed), run(path, feed)))


def domains(path):
    return {node.domain for graph in graphs_in(path) for node in graph.node}


def reason(job):
    return job.read("plan")["nodes"]["layer"]["reason"]


@pytest.mark.parametrize("op_type", ["LSTM", "GRU", "RNN"])
def test_the_weights_are_always_8_bit(project, op_type):
    job = project(recurrent_layer(op_type, BOTH_WAYS, True), count=4, target="arm")
    job.convert(until="quantize")
    assert large_tensors(job.quantized, 1024) == {"int8": 2}
    assert (all_operators(job.quantized)[op_type], domains(job.quantized)) == (1, {""})
    assert worst_db(job, job.quantized) > 35


@pytest.mark.parametrize(
    ("op_type", "attributes", "has_state", "opset"),
    [
        ("GRU", "", False, 17),
        ("GRU", ", linear_before_reset = 1", True, 17),
        ("GRU", BOTH_WAYS, True, 18),
        ("GRU", BOTH_WAYS + ", linear_before_reset = 1", False, 11),
        ("GRU", BACKWARD, False, 13),
        ("RNN", "", True, 17),
        ("RNN", BOTH_WAYS + ', activations = ["Relu", "Tanh"]', False, 17),
    ],
)
def test_an_integer_gru_or_rnn_is_a_standard_scan(project, op_type, attributes, has_state, opset):
    model = recurrent_layer(op_type, attributes, has_state, opset)
    job = project(model, count=4, target="arm", **INTEGERS)
    job.convert(until="quantize")
    found = all_operators(job.quantized)
    assert (found["Scan"], found[op_type], found["MatMul"]) == (1 + ("bidi" in attributes), 0, 0)
    assert (large_tensors(job.quantized, 512).keys(), domains(job.quantized)) == ({"int8"}, {""})
    assert worst_db(job, job.quantized) > 30


@pytest.mark.parametrize(
    ("attributes", "has_state"), [("", False), (BOTH_WAYS, True), (BACKWARD, True)]
)
def test_only_the_compiled_folder_has_the_integer_lstm(project, attributes, has_state):
    job = project(recurrent_layer("LSTM", attributes, has_state), count=4, **INTEGERS)
    report, compiled = job.convert().report, job.output / "compiled" / "model.onnx"
    assert (all_operators(job.quantized)["LSTM"], domains(job.quantized)) == (1, {""})
    assert [one.domain for one in onnx.load(job.quantized).opset_import] == [""]
    assert [all_operators(compiled)[name] for name in ("LSTM", "DynamicQuantizeLSTM")] == [0, 1]
    assert min(worst_db(job, compiled), worst_db(job, job.quantized)) > 30
    expected, actual = (
        [run(model, job.feed(seed))[0] for seed in range(4)] for model in (job.model, compiled)
    )
    # Each thread finds its own ranges. The standard file is 4 dB better than either count's.
    assert report.outputs[0].sqnr_db == pytest.approx(sqnr(expected, actual), abs=1)
    assert report.integer_mac_share == 1


@pytest.mark.parametrize(
    ("op_type", "attributes", "keys", "cause"),
    [
        ("GRU", "", {"target": "tensorrt"}, "tensorrt has no integer kernel for GRU"),
        ("GRU", ", clip = 2.0", {}, "cpu has no integer kernel for GRU of this form"),
        ("RNN", "", {"quant_type": "static"}, "quant_type is static"),
        ("LSTM", "", {"backend": "tvm"}, "only a folder that is compiled for onnxruntime"),
    ],
)
def test_what_rules_integers_out_is_named(project, op_type, attributes, keys, cause):
    job = project(recurrent_layer(op_type, attributes), count=4, **INTEGERS, **keys)
    job.convert(until="quantize")
    assert job.read("plan")["nodes"]["layer"]["precision"] == "int8_weights"
    assert cause in reason(job)


@pytest.mark.parametrize(
    ("slowdown", "keys", "precision", "cause"),
    [
        (0.5, {}, "dynamic", "finds the ranges"),
        (1.5, {}, "int8_weights", "integers were not clearly faster: they take 1.50 of the time"),
        (0.5, {"min_sqnr_db": 44}, "int8_weights", "integers cost too much accuracy"),
        (0.5, {"effort": "fast"}, "int8_weights", "no search timed them"),
    ],
)
def test_the_search_takes_integers_if_they_are_faster_and_accurate(
    project, monkeypatch, slowdown, keys, precision, cause
):
    def timed(_, choices, *baseline):
        return slowdown if choices.integer_recurrent else 0.9

    monkeypatch.setattr("quantline.search.timings.Timings.slowdown", timed)
    job = project(recurrent_layer("GRU"), count=4, **{"effort": "default"} | keys)
    job.convert(until="quantize")
    assert job.read("plan")["nodes"]["layer"]["precision"] == precision
    assert cause in reason(job)


def test_a_layer_that_is_asked_for_16_bits_does_not_get_8(project):
    job = project(recurrent_layer("GRU"), count=4, node_info={"layer": {"OutputType": "int16"}})
    job.convert(until="quantize")
    assert all_operators(job.quantized)["GRU"] == 1
    assert reason(job) == "cpu has no 16-bit kernel for GRU"
