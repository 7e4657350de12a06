"""The wheel, start-up, and the versions that CI runs on."""

import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import quantline
from graphs import residual_net

ROOT = Path(__file__).parents[2]


def python(*arguments, **options):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


def test_the_wheel_converts_outside_the_checkout(project, tmp_path):
    python("-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}", cwd=ROOT)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    packages = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert packages == {"quantline", "quantline_transformers"}

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert python("-c", "import quantline; print(quantline.__file__)", **options).startswith(
        str(site)
    )
    job = project(residual_net())
    assert "Verdict: good" in python("-m", "quantline", "convert", job.config, **options)


def test_start_up_loads_no_heavy_library():
    loaded = python("-c", "import quantline.cli, sys; print(*sys.modules)").split()
    assert not {"onnx", "onnxruntime", "numpy", "cv2", "skimage", "pydantic"} & set(loaded)


def test_the_public_names():
    assert quantline.__all__ == [
        "Model",
        "QuantlineError",
        "Result",
        "convert",
        "from_onnx",
        "io_quantization",
        "load",
    ]
    assert all(callable(getattr(quantline, name)) for name in quantline.__all__)


def test_ci_runs_on_the_oldest_onnx_and_onnxruntime_that_we_admit():
    """If the pins move on, raise the bounds, or give .ci/run a second run on the old versions."""
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pinned = (ROOT / "constraints.txt").read_text().split()
    for name in ("onnx", "onnxruntime"):
        (bound,) = (item.partition(">=")[2] for item in required if item.startswith(f"{name}>="))
        assert f"{name}=={bound}.0" in pinned
