"""The flags that `quantize` takes over from onnx2quant."""

import onnx
import pytest

from graphs import normal, two_inputs
from projects import cli, zipped


def test_the_flags_of_onnx2quant(project, monkeypatch):
    job = project(two_inputs(), lambda s: {"a": normal(1, 8, seed=s), "b": normal(1, 5, 8, seed=s)})
    monkeypatch.chdir(job.folder)
    ignored = [
        "-l",
        "--no-replace-div-with-mul",
        "--replace-constant-with-static-tensor",
        "--no-generate-artifacts-after-failed-shape-inference",
    ]
    result = cli(
        "quantize",
        "model.onnx",
        "-c",
        "b;b",
        "-c",
        "a;a",
        "-s",
        "batch:1",
        "--no-per-channel",
        "--effort",
        "fast",
        *ignored,
    )
    assert result.exit_code == 0, result.output
    assert result.output.count(": no effect, as") == 4

    def shapes():
        inputs = onnx.load("model_quant.onnx").graph.input
        return [[d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in inputs]

    assert shapes() == [[1, 8], [1, "steps", 8]]
    assert '"per_channel": false' in (job.folder / "model_quant_plan.json").read_text()
    result = cli("quantize", "model.onnx", "-u", "-m", "b:(1,3,8)", "-s", "batch:1")
    assert (result.exit_code, shapes()) == (0, [[1, 8], [1, 3, 8]])
    assert "Verdict: unverified" in result.output
    zipped(job, "a", "b")
    assert (
        "Verdict: good"
        in cli("quantize", "model.onnx", "-c", "data.zip", "--effort", "fast").output
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "or -u for random data"),
        (["-u", "-c", "a;a"], "not both"),
        (["-u", "-s", "bacth:1"], "Did you mean batch?"),
        (["-u", "-s", "batch"], "write it as batch:1"),
        (["-u", "-m", "b:(1,5,9)"], "does not fit 'b'"),
        (["-u", "-m", "c:(1,8)"], "has no input 'c'"),
    ],
)
def test_wrong_flags_name_the_remedy(project, flags, message):
    result = cli("quantize", project(two_inputs(), count=0).model_path, *flags)
    assert result.exit_code == 2
    assert message in result.output
