"""The key `state`: each sample is a sequence, and the model runs on its own state."""

import re

import numpy as np
import pytest
import yaml

from graphs import build, normal, runtime_operators, sqnr, weight
from projects import Project, cli
from quantline import QuantlineError
from sequences import write_wav
from streams import STATE, leaky_cell, stream

STEPS, FEW = 20, 8  # so few samples are not split, and the report is of them all


def sequence(seed):
    return {"x": normal(STEPS, 1, 32, seed=seed) + 0.5}


SEQUENCES = [sequence(seed)["x"] for seed in range(FEW)]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    keys = {"state": STATE, "target": "arm", "data_dir": "x", "calibration_type": "max"}
    keys["run_on_bpu"] = "heard; kept"  # or the cell would go to float, to lose less
    made = Project(tmp_path_factory.mktemp("state"), leaky_cell(), sequence, FEW, **keys)
    made.report = made.convert().report
    made.expected, made.states = stream(made.model, SEQUENCES)
    made.actual = stream(made.quantized, SEQUENCES)[0]
    return made


def test_the_report_is_of_the_model_on_its_own_state(job):
    (output,) = job.report.outputs
    on_float_state = stream(job.quantized, SEQUENCES, job.states)[0]
    assert output.name == "y"
    assert output.sqnr_db == pytest.approx(sqnr(job.expected, job.actual), abs=0.1)
    assert output.sqnr_db < sqnr(job.expected, on_float_state) - 3


def test_both_products_of_a_cell_keep_their_integer_kernels(job):
    found = runtime_operators(job.quantized)
    assert (found["MatMulIntegerToFloat"] >= 2, found["Gemm"]) == (True, 0)


def test_the_error_of_each_step_is_in_the_json_and_on_the_page(job):
    report, noise = job.read("report"), np.square(job.actual - job.expected).mean(axis=(0, 2, 3))
    errors, page = report["step_errors"], (job.output / "model_report.html").read_text("utf-8")
    assert (errors["output"], errors["ends"]) == ("y", list(range(1, STEPS + 1)))
    wanted = 10 * np.log10(np.square(job.expected).mean() / noise)
    np.testing.assert_allclose(errors["sqnr_db"], wanted, atol=0.1)
    assert report["state"] == [{"output": "state_out", "input": "state_in", "empty_shape": [1, 32]}]
    section = re.search(r'<section id="steps">.*?</section>', page, re.DOTALL).group()
    assert STEPS - 1 in [line.count("L") for line in re.findall(r' d="(M[^"]*)"', section)]


def test_calibration_sees_the_states_of_late_steps(job):
    grid = job.read("plan")["tensors"]["state_in"]
    assert np.ptp(job.states) > 4 * np.ptp(job.states[:, :2])
    assert 255 * grid["scale"] == pytest.approx(np.ptp(job.states), rel=0.02)


def test_infer_runs_a_whole_sequence(job):
    result = cli("infer", job.config, job.folder / "x" / "0.npy")
    assert result.exit_code == 0, result.output
    classes = re.findall(r"item \d+ +class (\d) \S+ +class (\d)", result.output)
    wanted = np.hstack([job.expected[0].argmax(2), job.actual[0].argmax(2)])
    np.testing.assert_array_equal(np.array(classes, int), wanted)
    assert "state_out" not in result.output


def test_evaluate_runs_whole_sequences(job):
    result = cli("evaluate", job.config, "--set", "metric=top1")
    assert result.exit_code == 0, result.output
    found, is_kept = job.read("evaluation"), job.expected.argmax(3) == job.actual.argmax(3)
    assert found["task"]["agreement"] == pytest.approx(100 * is_kept.mean(), abs=0.01)
    listed = {one["sample"]: one["sqnr_db"] for one in found["changed_most"]}
    wanted = {f"{n}.npy": sqnr(job.expected[n], job.actual[n]) for n in range(FEW)}
    assert listed == pytest.approx(wanted, abs=0.1)


def test_steps_may_lack_their_batch_axis_and_differ_in_number(project):
    def ragged(seed):
        return {"x": normal(3 + seed, 32, seed=seed)}

    job = project(leaky_cell(), ragged, 4, state=STATE, target="arm")
    report = job.convert().report
    expected, actual = (
        np.concatenate([stream(model, [ragged(seed)["x"]])[0][0] for seed in range(4)])
        for model in (job.model, job.quantized)
    )
    assert report.outputs[0].sqnr_db == pytest.approx(sqnr(expected, actual), abs=0.1)
    assert report.step_errors.ends == [1, 2, 3, 4, 5, 6]


def with_sounds(project, **keys):
    job = project(leaky_cell(48), count=0, cal_data_dir="sounds", sample_rate=8000, **keys)
    paths = [job.folder / "sounds" / f"{seed}.wav" for seed in range(4)]
    return job, [write_wav(path, 500, seed=n)[:, 0] / 32768 for n, path in enumerate(paths)]


@pytest.mark.parametrize(
    ("keys", "step"),
    [({}, 48), ({"frame_length": 48, "frame_step": 32}, 32), ({"frame_step": 64}, 64)],
    ids=["the model's length", "overlap", "gaps"],
)
def test_sounds_are_cut_into_frames(project, keys, step):
    job, sounds = with_sounds(project, state=STATE, target="arm", **keys)
    report, count = job.convert().report, -(-500 // step)
    # As in a live stream, the first frame has silence where the sound before it would be.
    padded = [np.float32(np.pad(sound, (max(48 - step, 0), 64))) for sound in sounds]
    frames = [[sound[n * step :][:48] for n in range(count)] for sound in padded]
    expected, actual = (stream(model, frames)[0] for model in (job.model, job.quantized))
    assert report.step_errors.ends[-1] == count
    assert report.outputs[0].sqnr_db == pytest.approx(sqnr(expected, actual), abs=0.01)


def test_a_frame_length_that_the_model_does_not_take_is_refused(project):
    job, _ = with_sounds(project, state=STATE, frame_length=40)
    with pytest.raises(QuantlineError, match="'x' is 1x48, but frame_length is 40"):
        job.convert()


def test_init_writes_a_config_that_streams_sounds(project):
    job, _ = with_sounds(project)
    job.config.unlink()
    result = cli("init", job.model_path, "--data", job.folder / "sounds", "-o", job.config)
    assert result.exit_code == 0, result.output
    sections = yaml.safe_load(job.config.read_text("utf-8")).values()
    keys = {key: value for section in sections for key, value in (section or {}).items()}
    assert (keys["state"], keys["sample_rate"], keys["frame_length"]) == (STATE, 8000, 48)
    checked = cli("check", job.config)
    assert checked.exit_code == 0, checked.output


SUGGESTION = 'set `state: {"state_out": "state_in"}`'


def test_the_key_is_suggested_for_single_steps(project):
    job = project(leaky_cell(), count=4, target="arm")
    report = job.convert().report
    assert sum(SUGGESTION in warning for warning in report.warnings) == 1
    assert ([one.name for one in report.outputs], report.step_errors) == (["y", "state_out"], None)


def test_the_key_is_suggested_when_sequences_do_not_fit_without_it(project):
    with pytest.raises(QuantlineError, match=re.escape(SUGGESTION)):
        project(leaky_cell(), sequence, 2).convert()


def two_states():
    return build(
        """(float[1, 8] x, float[1, 8] h, float[1, 4] c)
            => (float[1, 8] y, float[1, 8] hn, float[1, 4] cn) {
            hn = Add(x, h)
            cn = Neg(c)
            y = MatMul(hn, w)
        }""",
        w=weight(8, 8),
    )


def only_state(inputs):
    outputs = "float[1, 8] hn" + ", float[1, 8] y" * ("x" not in inputs)
    return build(f"({inputs}) => ({outputs}) {{ hn = Neg(h) y = Abs(h) }}")


BOTH = {"hn": "h", "cn": "c"}


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        (two_states(), {"state": {"h": "hn"}}, "state: write the output first.*{hn: h}"),
        (two_states(), {"state": {"hnn": "h"}}, "state: .*no output 'hnn'. Did you mean.*hn"),
        (two_states(), {"state": {"hn": "q"}}, "state: .*no input 'q'.*inputs are: x; h; c"),
        (two_states(), {"state": {"hn": "c"}}, "state: the input 'c' cannot take 'hn'"),
        (two_states(), {"state": {"hn": "h", "y": "h"}}, "state: two outputs feed one input"),
        (two_states(), {"state": ["hn", "h"]}, "state: .*{state_out: state_in}"),
        (two_states(), {"state": BOTH, "input_batch": 2}, "input_batch: "),
        (two_states(), {"state": BOTH, "input_values": {"h": 0}}, "input_values: h is state too"),
        (only_state("float[1, 8] x, float[1, 8] h"), {"state": {"hn": "h"}}, "nothing is left to"),
        (only_state("float[1, 8] h"), {"state": {"hn": "h"}}, "no input is left for the samples"),
    ],
)
def test_a_bad_state_is_refused_with_its_remedy(project, model, keys, message):
    job = project(model, lambda seed: {"x": normal(5, 1, 8, seed=seed)}, 2, **keys)
    with pytest.raises(QuantlineError, match=message):
        job.convert()


@pytest.mark.parametrize(
    ("shape", "message"),
    [((5, 1, 7), "5x1x7, and 'x' takes 1x8 in each step"), ((0, 1, 8), "no step|empty")],
)
def test_a_file_that_is_no_sequence_is_refused(project, shape, message):
    job = project(two_states(), lambda seed: {"x": normal(*shape, seed=seed)}, 2, state=BOTH)
    with pytest.raises(QuantlineError, match=message):
        job.convert()


def test_inputs_with_unequal_steps_are_refused(project):
    def unequal(seed):
        return {"x": normal(5, 1, 8, seed=seed), "c": normal(4, 1, 4, seed=seed)}

    with pytest.raises(QuantlineError, match="unequal steps: 5 for 'x', 4 for 'c'"):
        project(two_states(), unequal, 2, state={"hn": "h"}).convert()
