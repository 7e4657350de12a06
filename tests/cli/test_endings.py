"""How commands start and end, and what they make of odd names."""

import json
import os
import subprocess
import sys

import pytest
import typer

from graphs import build, weight
from projects import cli
from quantline.report.console import terminal

NOT_UTF8 = os.fsdecode(b"r\xe9s")


def small_net():
    body = "h = MatMul(x, w) r = Relu(h) y = MatMul(r, w)"
    return build(f"(float[4, 8] x) => (float[4, 8] y) {{ {body} }}", w=weight(8, 8))


def test_the_last_line_is_the_reason_for_status_3(project):
    job = project(small_net(), count=8, target="arm", min_sqnr_db=90)
    result = cli("convert", job.config)
    lines = result.output.splitlines()
    assert (result.exit_code, job.read("report")["verdict"]) == (3, "good")
    assert lines[-1].startswith("Limit missed: min_sqnr_db is 90")
    assert lines == [line.rstrip() for line in lines]


def test_odd_names_stay_text_in_every_output(project, tmp_path):
    model = small_net()
    model.graph.node[0].name = "red\x1b[31m\x9b"
    project(model, count=8, target="arm", log_level="debug").folder.joinpath("x/0.npy").rename(
        tmp_path / "x" / f"{NOT_UTF8}.npy"
    )
    folder = tmp_path / NOT_UTF8
    folder.mkdir()
    for name in ("x", "model.onnx", "config.yaml"):
        (tmp_path / name).rename(folder / name)
    result = cli("convert", folder / "config.yaml")
    assert result.exit_code == 0, result.output
    log, page, report = (
        (folder / "model_output" / f"model{ending}").read_text("utf-8")
        for ending in (".log", "_report.html", "_report.json")
    )
    for text in (result.output, log, page):
        assert (r"red\x1b[31m\x9b" in text, r"r\xe9s" in text, "\x1b" in text) == (
            True,
            True,
            False,
        )
    assert r"r\xe9s" in json.loads(report)["config"]["model_parameters"]["onnx_model"]


def test_a_path_that_the_system_refuses_is_bad_input(tmp_path, capsys):
    with pytest.raises(typer.Exit) as ending, terminal():
        tmp_path.read_bytes()
    assert ending.value.exit_code == 2
    assert f"{tmp_path}: Is a directory" in capsys.readouterr().err


def test_an_error_of_the_system_that_names_no_path_stays_a_bug():
    with pytest.raises(OSError, match="Bad file descriptor"), terminal():
        os.close(-1)


# Python runs this first. It tells the variable before onnxruntime can read it, and stops.
SPY = """
import os, sys
def on_event(event, arguments):
    if event == "import" and arguments[0].startswith("onnx"):
        os.write(1, os.environ.get("ORT_DISABLE_TELEMETRY", "unset").encode())
        os._exit(0)
sys.addaudithook(on_event)
"""


@pytest.mark.parametrize(
    ("arguments", "given", "found"),
    [
        (["-m", "quantline", "check", "m.onnx"], None, "1"),
        (["-m", "quantline.tools.replace_inf_weights"], None, "1"),
        (["-m", "quantline.tools.replace_inf_weights"], "0", "0"),
        (["-c", "import quantline.tools.replace_inf_weights"], None, "unset"),
    ],
)
def test_only_the_command_line_turns_telemetry_off(tmp_path, arguments, given, found):
    (tmp_path / "sitecustomize.py").write_text(SPY)
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "ORT_DISABLE_TELEMETRY": given}
    variables = {name: value for name, value in variables.items() if value is not None}
    result = subprocess.run([sys.executable, *arguments], env=variables, capture_output=True)
    assert result.stdout.decode() == found, result.stderr
