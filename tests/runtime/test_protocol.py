"""A second `Runtime` serves calibration and the `Evaluator`, and agrees with onnxruntime."""

import numpy as np
import onnx_ir as ir
import pytest

from graphs import build, normal, run, sqnr, stored, weight
from quantline.calibrate.collect import collect
from quantline.metrics.evaluator import Candidate, Evaluator
from quantline.metrics.outputs import OutputErrors
from quantline.progress import Progress
from quantline.runtime.registry import get_runtime
from reference_runtime import ReferenceRuntime, samples_of

ARRAYS = [normal(4, 32, seed=seed) for seed in range(6)]
RUNTIMES = pytest.mark.parametrize("make_runtime", [ReferenceRuntime, get_runtime])


def mlp():
    return build(
        """(float[4, 32] x) => (float[4, 8] y) {
            first = MatMul(x, w1)
            act = Relu(first)
            y = MatMul(act, w2)
        }""",
        19,
        9,
        w1=weight(32, 32),
        w2=weight(32, 8),
    )


@RUNTIMES
def test_calibration_sees_inner_tensors_in_either_runtime(make_runtime):
    model, samples = ir.from_proto(mlp()), samples_of(ARRAYS)
    found = collect(make_runtime(), model, {"act": [-1]}, samples, Progress())["act"]
    act = np.maximum(np.concatenate(ARRAYS) @ stored(mlp())["w1"], 0)
    assert (found.samples, found.low, found.high) == (6, 0, pytest.approx(act.max(), rel=1e-5))
    np.testing.assert_allclose(found.channels[-1].mean, act.mean(axis=0), atol=1e-5)
    assert [output.name for output in model.graph.outputs] == ["y"]


@RUNTIMES
def test_the_evaluator_scores_a_quantized_model_alike_in_either_runtime(project, make_runtime):
    job = project(mlp(), count=8, target="arm", run_on_bpu="MatMul")
    job.convert(until="quantize")
    evaluator = Evaluator(make_runtime(), Candidate(lambda: job.model_path, "float"), Progress())
    candidate = Candidate(lambda: job.quantized, optimize=False)
    (error,) = evaluator.score(candidate, samples_of(ARRAYS), OutputErrors())
    expected, actual = (
        [run(path, {"x": x}, optimize=False) for x in ARRAYS]
        for path in (job.model_path, job.quantized)
    )
    assert 15 < error.total.sqnr_db == pytest.approx(sqnr(expected, actual), abs=0.1)


def test_the_evaluator_asks_its_runtime_for_latencies():
    small = build("(float[4, 32] x) => (float[4, 32] y) { y = Neg(x) }")
    candidates = [Candidate(model.SerializeToString) for model in (mlp(), small)]
    evaluator = Evaluator(ReferenceRuntime(), candidates[0], Progress())
    assert evaluator.timing(*candidates, {"x": ARRAYS[0]})[:2] == (3, 1)
