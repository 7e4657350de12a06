"""Random graphs with integer inputs, recurrent layers, Einsum and control flow."""

import numpy as np
import onnx
import pytest

from compilers import for_target, needs_openvino
from generated import trial
from generated.draft import open_session
from generated.graph import STEPWISE, generate


@pytest.mark.parametrize(
    "seed", [for_target(target, seed) for seed, (target, _) in enumerate(trial.SETTINGS[:12])]
)
def test_a_stepwise_graph_converts_well_or_says_that_it_did_not(seed, tmp_path):
    outcome = trial.run_trial(seed, tmp_path, stepwise=True)
    assert outcome.fault is None, outcome.detail


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(43, id="bodies share a weight that onnxruntime packs"),
        pytest.param(168, id="a Loop makes no turn"),
        pytest.param(242, id="outputs look like boxes at one size", marks=needs_openvino),
        pytest.param(418, id="a float layer captures a dequantized tensor"),
        pytest.param(477, id="a stack of matrices has an input with a borrowed scale"),
        pytest.param(726, id="an int8 vector meets a bias at opset 21"),
        pytest.param(961, id="a body captures what a float MaxPool makes of integers"),
    ],
)
def test_a_graph_that_once_failed(seed, tmp_path):
    outcome = trial.run_trial(seed, tmp_path, stepwise=True)
    assert outcome.fault is None, outcome.detail


@needs_openvino
@pytest.mark.parametrize("seed", [42, 81])
def test_openvino_takes_recurrent_layers_with_8_bit_weights(seed, tmp_path):
    outcome = trial.run_trial(seed, tmp_path, stepwise=True)
    assert (outcome.target, outcome.verdict, outcome.fault) == ("openvino", "good", None)


def test_every_graph_runs_and_has_a_new_kind_of_step():
    cases = [generate(seed, stepwise=True) for seed in range(80)]
    assert cases[7].model == generate(7, stepwise=True).model
    wanted = {step.__name__ for kind in STEPWISE for step in kind}
    assert wanted <= {step for case in cases for step in case.steps}
    for case in cases:
        assert wanted & set(case.steps)
        onnx.checker.check_model(case.model, full_check=True)
        session = open_session(trial.unnamed(case.model))
        for seed in trial.FRESH_SEEDS:
            assert all(np.isfinite(y).all() for y in session.run(None, case.feed(seed, True)))


def test_a_large_embedding_row_that_no_sample_reads_is_warned_of(tmp_path):
    outcome = trial.run_trial(694, tmp_path, stepwise=True)
    assert (outcome.fault, outcome.is_foretold) == (None, True)
