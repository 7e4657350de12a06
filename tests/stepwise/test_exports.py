"""Models with state in the forms that PyTorch exports, through each command."""

import subprocess
import sys

import numpy as np
import pytest

from graphs import build, normal, sqnr, weight
from projects import cli
from quantline import QuantlineError
from streams import STATE, leaky_cell, session, stream

SET_STATE = ("--set", "state={state_out: state_in}")


def time_major(batch):
    return build(
        f"""(float[T, {batch}, 8] x, float[1, {batch}, 16] state_in)
            => (float[T, 1, {batch}, 16] y, float[1, {batch}, 16] state_out) {{
            y, state_out = GRU<hidden_size = 16>(x, w, r, "", "", state_in)
        }}""",
        w=normal(1, 48, 8, scale=0.3),
        r=normal(1, 48, 16, scale=0.2),
    )


@pytest.mark.parametrize(
    ("batch", "shape"),
    [("B", (5, 4, 1, 8)), ("B", (5, 4, 8)), ("B", (1, 5, 4, 2, 8)), (1, (5, 4, 1, 8))],
)
def test_a_step_may_have_time_before_its_batch(project, batch, shape):
    def sequence(seed):
        return {"x": normal(*shape, seed=seed)}

    def outputs(model):
        opened = session(model)
        for frames in (sequence(seed)["x"].reshape(5, 4, -1, 8) for seed in range(3)):
            state = np.zeros((1, frames.shape[2], 16), np.float32)
            for x in frames:
                y, state = opened.run(None, {"x": x, "state_in": state})
                yield y

    job = project(time_major(batch), sequence, 3, state=STATE, target="arm")
    report = job.convert().report
    wanted = sqnr(*(np.array(list(outputs(model))) for model in (job.model, job.quantized)))
    assert report.step_errors.ends[-1] == 5
    assert report.outputs[0].sqnr_db == pytest.approx(wanted, abs=0.1)


def test_a_file_that_could_be_a_stack_or_batches_gets_a_note(project):
    job = project(time_major("B"), lambda seed: {"x": normal(5, 4, 2, 8)}, 1, state=STATE)
    assert "was read as 5 sequences" in cli("check", job.config).output


def summing(shape, width):
    """Its output, of that shape, is the sum of its inputs so far."""
    return build(
        f"""(float[1, {width}] x, float[1, {width}] state_in)
            => (float{list(shape)} y, float[1, {width}] state_out) {{
            heard = MatMul(x, w)
            state_out = Add(heard, state_in)
            y = Reshape(state_out, sizes)
        }}""",
        w=np.eye(width, dtype=np.float32),
        sizes=np.array(shape),
    )


@pytest.mark.parametrize("shape", [(1, 2), (1, 1, 2), (2,)])
def test_a_labelled_sequence_is_scored_by_its_last_step(project, shape):
    keys = {"state": STATE, "metric": "top1", "data_dir": "words", "cal_data_dir": "words"}
    job = project(summing(shape, 2), count=0, **keys)
    steps = np.float32([[1, 0], [1, 0], [0, 5]])
    for label, frames in enumerate((steps[:, ::-1], steps)):
        (job.folder / "words" / str(label)).mkdir(parents=True)
        np.save(job.folder / "words" / str(label) / "a.npy", frames)
    result = cli("evaluate", job.config, "--float")
    assert result.exit_code == 0, result.output
    assert job.read("evaluation")["figures"][0]["value"] == 100
    assert "scored by its last step" in result.output


def test_one_score_in_each_step_is_not_taken_for_classes(project):
    job = project(summing((1,), 1), lambda seed: {"x": normal(6, 1, seed=seed)}, 2, state=STATE)
    result = cli("infer", job.config, job.folder / "x" / "0.npy", "--float")
    assert ("y 6x1" in result.output, "class" in result.output) == (True, False)


def sequence(seed):
    return {"x": normal(6, 1, 32, seed=seed)}


def test_init_takes_sequences_of_tensors(project):
    job = project(leaky_cell(), sequence, 2)
    job.config.unlink()
    result = cli("init", job.model_path, "--data", job.folder / "x", "-o", job.config)
    assert result.exit_code == 0, result.output
    checked = cli("check", job.config)
    assert checked.exit_code == 0, checked.output


def test_verify_advises_state_and_takes_it(project):
    job = project(leaky_cell(), sequence, 2, state=STATE, target="arm")
    job.convert()
    command = ("verify", job.model_path, job.quantized, "-c", f"x;{job.folder / 'x'}")
    assert "set `state:" in cli(*command).output
    result = cli(*command, *SET_STATE, "-o", job.output / "model_other")
    assert result.exit_code == 0, result.output
    frames = [sequence(seed)["x"] for seed in range(2)]
    wanted = sqnr(*(stream(model, frames)[0] for model in (job.model, job.quantized)))
    assert job.read("other_report")["outputs"][0]["sqnr_db"] == pytest.approx(wanted, abs=0.1)


@pytest.mark.parametrize(
    ("override", "remedy"),
    [
        ("state={state_out:state_in}", "Put a space after the colon"),
        ("input_values={sr:16000}", "Put a space after the colon"),
        ("state.state_out=state_in", "--set 'state={state_out: state_in}'"),
    ],
)
def test_a_mistyped_map_is_refused_with_its_spelling(project, override, remedy):
    result = cli("check", project(leaky_cell(), count=0).config, "--set", override)
    assert (result.exit_code, remedy in result.output) == (2, True), result.output


def test_a_folded_rate_must_be_that_of_the_sound(project):
    job = project(leaky_cell(), count=0, input_values={"sr": 8000}, sample_rate=16000)
    with pytest.raises(QuantlineError, match="16000 Hz by sample_rate, but sr differs"):
        job.convert()


def test_a_batch_first_head_loads_in_float16(project):
    model = build(
        """(float[4, 2, 64] x) => (float[2, 4, 10] y) {
            batch_first = Transpose<perm = [1, 0, 2]>(x)
            y = MatMul(batch_first, w)
        }""",
        w=weight(64, 10),
    )
    job = project(model, count=2, precision="fp16")
    # In a process of its own, as the fault is a segmentation fault.
    command = [sys.executable, "-m", "quantline", "convert", job.config]
    assert subprocess.run(command, capture_output=True, check=False).returncode == 0
    tool = [*command[:3], "tools", "convert_fp32_to_fp16", "--input", job.folder / "model.onnx"]
    done = subprocess.run([*tool, "--output", job.folder / "half.onnx"], capture_output=True)
    assert done.returncode == 0, done.stderr
    loading = "import onnxruntime, sys; onnxruntime.InferenceSession(sys.argv[1])"
    subprocess.run([sys.executable, "-c", loading, job.folder / "half.onnx"], check=True)
