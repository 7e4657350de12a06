"""`convert` and `quantline verify` measure one model with one verifier."""

import json

import pytest

from graphs import operators, residual_net
from projects import cli
from quantline.runtime.onnxruntime import OnnxRuntime
from reference_runtime import as_proto


@pytest.fixture
def timed(monkeypatch):
    """For each timing, the models that it compares. A node counts as a millisecond."""
    calls, real_open = [], OnnxRuntime.open

    def open_and_note(self, model, label, **options):
        session = real_open(self, model, label, **options)
        session.model = model
        return session

    def latencies(self, runs):
        calls.append([as_proto(session.model) for session, _ in runs])
        return [[float(len(model.graph.node))] for model in calls[-1]]

    monkeypatch.setattr(OnnxRuntime, "open", open_and_note)
    monkeypatch.setattr(OnnxRuntime, "latencies", latencies)
    return calls


@pytest.mark.parametrize(
    "keys",
    [{}, {"output_dtype": "uint8"}, {"input_dtype": "uint8"}],
)
def test_both_commands_give_the_same_figures_against_the_same_baseline(project, timed, keys):
    job = project(residual_net(), count=12, target="arm", **keys)  # too few to hold any out
    job.convert()
    data = f"x;{job.folder / 'x'}"
    assert (
        cli("verify", job.model_path, job.quantized, "-c", data, "--target", "arm").exit_code == 0
    )
    ours = job.read("report")
    external = json.loads((job.output / "model_quantized_model_verify_report.json").read_text())

    assert ours["samples"]["report"] == external["samples"]["report"] == 12
    for key in ("verdict", "outputs", "sizes", "latency", "integer_mac_share"):
        assert external[key] == ours[key], key
    assert "BatchNormalization" not in operators(job.optimized)
    users, shipped = operators(job.model), operators(job.quantized)
    assert [list(map(operators, models)) for models in timed] == [[users, shipped]] * 2
