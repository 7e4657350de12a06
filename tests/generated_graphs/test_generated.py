"""Random graphs, and the smallest form of each fault that they have found."""

from collections import Counter

import numpy as np
import onnx
import pytest

from compilers import for_target
from generated import trial
from generated.arithmetic import ARITHMETIC
from generated.graph import generate
from generated.layers import LAYERS
from generated.movement import MOVEMENT
from graphs import build, normal, weight


@pytest.mark.parametrize(
    "seed", [for_target(target, seed) for seed, (target, _) in enumerate(trial.SETTINGS)]
)
def test_a_random_graph_converts_well_or_says_that_it_did_not(seed, tmp_path):
    outcome = trial.run_trial(seed, tmp_path)
    assert outcome.fault is None, outcome.detail


def test_thin_statistics_keep_room_for_new_data_beside_rich_ones(tmp_path):
    outcome = trial.run_trial(2522, tmp_path, ("openvino", "default"))
    assert outcome.fresh_db > 25


def test_the_generator_repeats_itself_and_takes_every_step():
    cases = list(map(generate, range(150)))
    assert cases[7].model == generate(7).model
    taken = Counter(step for case in cases for step in case.steps)
    assert set(taken) == {step.__name__ for step in (*LAYERS, *ARITHMETIC, *MOVEMENT)}
    assert {case.model.opset_import[0].version for case in cases} == set(range(7, 24))


def test_the_trial_sees_a_model_that_is_worse_than_its_verdict(tmp_path, monkeypatch):
    convert = trial.convert

    def spoil(config):
        job = convert(config)
        model = onnx.load(job.files.quantized)
        for tensor in model.graph.initializer:
            if tensor.name.endswith("weight_quantized"):
                values = -onnx.numpy_helper.to_array(tensor)
                tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        onnx.save(model, job.files.quantized)
        return job

    monkeypatch.setattr(trial, "convert", spoil)
    assert trial.run_trial(0, tmp_path).fault == "silently wrong"


MAP = "float[1, 8, 6, 6]"
CONSTANTS = {
    "w": weight(8, 8, 1, 1),
    "half": weight(8, 4, 1, 1),
    "stack": weight(8, 6, 6),
    "halves": np.int64([4, 4]),
    "border": np.int64([0, 0, 1, 1] * 2),
    "forty": 40.0,
}
FOUND = {
    "an unread part of a Split": (
        ("tflite", 17),
        "c = Conv(x, w) unread, part = Split<axis = 1>(c, halves) y = Conv(part, half)",
    ),
    "a stack of weights that reads a quantized tensor": (
        ("ryzenai", 17),
        "c = Conv(x, w) y = MatMul(c, stack)",
    ),
    "padding with a value outside the range": (
        ("tflite", 17),
        "c = Conv(x, w) p = Pad(c, border, forty) y = Conv(p, w)",
    ),
    "an old Pad with an idle value": (
        ("arm", 9),
        'p = Pad<mode = "edge", pads = [0, 0, 1, 1, 0, 0, 1, 1], value = 1.0>(x) y = Conv(p, w)',
    ),
}


@pytest.mark.parametrize("kind", FOUND)
def test_what_random_graphs_found(project, kind):
    (target, opset), body = FOUND[kind]
    model = build(f"({MAP} x) => (float[1, 8, H, W] y) {{ {body} }}", opset, **CONSTANTS)
    job = project(model, target=target)
    report = job.convert().report
    assert (report.verdict, report.violations) == ("good", [])
    assert not any("clean-up" in warning for warning in report.warnings)
    assert job.sqnr() > 25


def test_an_input_name_may_be_too_long_for_a_folder(project):
    model = build(f"({MAP} x) => ({MAP} y) {{ y = Conv(x, w) }}", **CONSTANTS)
    model.graph.input[0].name = model.graph.node[0].input[0] = "x" * 300
    job = project(model, lambda seed: {"samples": normal(1, 8, 6, 6, seed=seed)})
    assert job.convert().verdict == "good"
