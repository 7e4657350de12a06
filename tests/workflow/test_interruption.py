"""Runs that are killed, that fill the disk, or that meet another run."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from graphs import normal, residual_net, weight
from projects import cli

STAGES = ("prepare", "calibrate", "quantize", "verify", "compile")
# Dies just before the rename that would give the named file its final name.
KILLED = """
import os, signal, sys
from pathlib import Path
from quantline.cli import main

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
name, how = sys.argv.pop(), sys.argv.pop()
replace = Path.replace

def dying(self, target):
    if Path(target).name.endswith(name):
        os.kill(os.getpid(), getattr(signal, how))
    return replace(self, target)

Path.replace = dying
main()
"""


def assert_whole(job):
    """Every file under a final name opens, and a report describes the model beside it."""
    for path in job.output.glob("model_*"):
        if path.suffix == ".onnx":
            onnx.checker.check_model(path)
        elif path.suffix == ".json":
            json.loads(path.read_text())
        elif path.suffix == ".npz":
            np.load(path).close()
        else:
            assert path.read_text().rstrip().endswith("</html>")
    if (job.output / "model_report.json").exists():
        assert job.read("report")["sizes"]["quantized_bytes"] == job.quantized.stat().st_size
    else:
        assert not (job.output / "model_report.html").exists()


def redone(result):
    return [
        stage.name for stage in result.report.stages if stage.name in STAGES and not stage.cached
    ]


@pytest.mark.parametrize(
    ("how", "name", "stage"),
    [
        ("SIGKILL", "optimized_float_model.onnx", "prepare"),
        ("SIGKILL", "quantized_model.onnx", "quantize"),
        ("SIGKILL", "plan.json", "quantize"),
        ("SIGKILL", "report.html", None),
        ("SIGINT", "plan.json", "quantize"),
    ],
)
def test_a_stopped_run_leaves_whole_files_and_the_next_resumes(project, how, name, stage):
    job = project(residual_net(), exclude="stem")
    job.convert()
    job.configure(exclude=None, input_shape="1x3x16x16")  # another model, of another size
    command = [sys.executable, "-c", KILLED, "convert", job.config, how, name]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode in (-signal.SIGKILL, 130)
    assert "Traceback" not in ended.stderr
    assert_whole(job)
    assert redone(job.convert()) == list(STAGES[STAGES.index(stage) :] if stage else ())
    assert not list(job.output.glob(".*.partial"))


@pytest.mark.parametrize("name", ["original_float_model", "quantized_model", "plan", "report.json"])
def test_a_full_disk_is_an_error_that_damages_nothing(project, monkeypatch, name):
    job = project(residual_net(), exclude="stem")
    job.convert()
    job.configure(exclude=None, input_shape="1x3x16x16")
    real_open = Path.open

    def until_full(path, mode="r", *others, **named):
        stream = real_open(path, mode, *others, **named)
        if name not in path.name or mode != "wb":
            return stream
        with stream:
            stream.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", until_full)
        result = cli("convert", job.config)
    assert (result.exit_code, "No space left on device" in result.output) == (2, True)
    assert_whole(job)
    assert not list(job.output.glob(".*.partial"))
    assert job.convert().verdict == "good"


def test_two_runs_in_one_folder_take_turns(project):
    job = project(residual_net(), effort="default")
    command = [sys.executable, "-m", "quantline", "convert", job.config, "--set"]
    runs = [
        subprocess.Popen([*command, f"exclude={name}"], stdout=subprocess.PIPE)
        for name in ("stem", "last")
    ]
    assert [run.communicate() and run.returncode for run in runs] == [0, 0]
    assert_whole(job)
    lines = (job.output / "model.log").read_text().splitlines()
    turns = [line.split()[3] for line in lines if "Config:" in line or "Verdict:" in line]
    assert turns == ["Config:", "Verdict:"] * 2


def new_weights(job):
    job.model.graph.initializer[0].CopyFrom(
        onnx.numpy_helper.from_array(weight(32, 3, 3, 3, seed=5), "w1")
    )
    onnx.save(job.model, job.model_path)


@pytest.mark.parametrize(
    ("change", "stages"),
    [
        (lambda job: None, ()),
        (
            lambda job: (job.folder / "x" / "0.npy").rename(job.folder / "x" / "renamed.npy"),
            ["verify"],
        ),
        (lambda job: job.configure(log_level="debug"), ()),
        (lambda job: job.configure(min_cosine=0.9), ()),
        (lambda job: job.configure(weight_granularity="tensor"), STAGES[2:]),
        (
            lambda job: np.save(job.folder / "x" / "0.npy", 3 * normal(1, 3, 16, 16, seed=77)),
            STAGES[1:],
        ),
        (new_weights, STAGES),
        (lambda job: job.configure(input_shape="1x3x16x16"), STAGES),
        (lambda job: job.quantized.write_bytes(b"damaged"), ["quantize"]),
    ],
)
def test_a_change_redoes_exactly_what_depends_on_it(project, change, stages):
    job = project(residual_net(), count=20)
    job.convert()
    change(job)
    assert redone(job.convert()) == list(stages)
