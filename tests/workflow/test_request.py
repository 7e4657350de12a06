"""One `Request` for all three doors, and stages that leave what they are given alone."""

import dataclasses
import shutil

import pytest

import quantline
from graphs import build, residual_net, weight
from planted import uneven_net
from projects import cli
from stages import frozen, stages_of


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "target", "effort"), [(uneven_net, "arm", "default"), (residual_net, "tflite", "fast")]
)
def test_the_yaml_the_flags_and_the_api_write_the_same_bytes(project, make, target, effort):
    job = project(make(), target=target, effort=effort)
    job.convert(until="quantize")

    by_flags, by_api = job.folder / "flags.onnx", job.folder / "api.onnx"
    flags = ["-c", f"x;{job.folder / 'x'}", "--target", target, "--effort", effort]
    assert cli("quantize", job.model_path, *flags, "-o", by_flags).exit_code == 0

    model = quantline.from_onnx(job.model_path)
    model.calibrate([job.feed(seed) for seed in reversed(range(36))])
    model.quantize(target=target, effort=effort)
    model.save(by_api)

    assert by_flags.read_bytes() == job.quantized.read_bytes()
    assert by_api.read_bytes() == job.quantized.read_bytes()


def test_a_request_is_frozen_and_so_are_its_parts(project):
    with stages_of(project(residual_net(), count=2)) as run:
        request = run.request
    for value in (request, request.files, request.overrides, request.aim, request.inputs[0]):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, dataclasses.fields(value)[0].name, None)
    for value, key in (
        (request.config, "quantization_parameters"),
        (request.config.quantization_parameters, "effort"),
        (request.target, "runs_here"),
    ):
        with pytest.raises(ValueError, match="frozen"):
            setattr(value, key, getattr(value, key))


def random_net():
    return build(
        """(float[4, 32] x) => (float[4, 16] y) {
            noise = RandomNormalLike(x)
            noisy = Add(x, noise)
            y = MatMul(noisy, w)
        }""",
        w=weight(32, 16),
    )


def run_and_watch(job):
    """Run every stage, and check after each that all earlier results are as they were."""
    with stages_of(job) as run:
        watched = {
            "request": lambda: run.request,
            "samples": lambda: run.preprocessed,
            "prepared": lambda: (run.prepared, run.prepared.model, run.prepared.samples),
            "calibrated": lambda: (run.calibrated, run.calibrated.path.read_bytes()),
            "graph": lambda: run.quantized.graph(),
            "measured": lambda: run.measured,
            "report": lambda: run.report,
        }
        first = {}
        for stage, result in watched.items():
            first[stage] = frozen(result())
            changed = [name for name in first if frozen(watched[name]()) != first[name]]
            assert not changed, f"making {stage} changed {changed}"
    return run


@pytest.mark.parametrize("effort", ["fast", "default"])
def test_no_stage_changes_what_it_was_given(project, effort):
    job = project(uneven_net(), target="arm", effort=effort, output_dtype="uint8")
    run = run_and_watch(job)
    assert run.quantized.graph().plan.choices.equalized
    assert not run.calibrated.choices.equalized


def test_fast_effort_takes_fewer_samples_without_changing_the_split(project, monkeypatch):
    monkeypatch.setattr("quantline.search.fast_rules.affordable", lambda budget, cost, least: 3)
    run = run_and_watch(project(uneven_net(), target="arm"))
    assert (len(run.preprocessed.samples.fit), run.report.samples.fit) == (24, 3)


def test_a_saved_plan_brings_its_effort_and_is_not_changed(project):
    job = project(uneven_net(), target="arm", effort="default")
    job.convert(until="quantize")
    searched = job.quantized.read_bytes()
    shutil.copy(job.output / "model_plan.json", job.folder / "saved.json")
    job.configure(plan="saved.json", effort="fast")
    run = run_and_watch(job)
    assert run.request.config.quantization_parameters.effort == "fast"
    assert (run.prepared.effort, job.quantized.read_bytes()) == ("default", searched)


def test_a_target_with_static_shapes_leaves_the_requests_inputs_dynamic(project):
    run = run_and_watch(project(uneven_net(), target="qnn"))
    assert run.request.inputs[0].shape == (None, 4, 8, 8)
    assert run.preprocessed.inputs[0].shape == (1, 4, 8, 8)


def test_a_random_model_gets_no_search_and_keeps_the_requests_effort(project):
    run = run_and_watch(project(random_net(), target="arm", effort="default"))
    assert run.request.config.quantization_parameters.effort == "default"
    assert (run.prepared.effort, run.report.search) == ("fast", [])
