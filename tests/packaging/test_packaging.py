import os
import re
import shlex
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import quantline
from graphs import build, residual_net, weight
from projects import cli, write_photos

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


def test_the_readmes_commands_run(project, monkeypatch):
    text = (ROOT / "README.md").read_text()
    job = project(
        build(
            "(float[1, 3, 8, 8] input) => (float[1, 8, 6, 6] y) { y = Conv(input, w) }",
            w=weight(8, 3, 3, 3),
        )
    )
    monkeypatch.chdir(job.folder)
    (job.folder / "input").rename("samples")
    write_photos(job.folder / "photos", 3)
    (job.folder / "my.yaml").write_text(re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1])
    commands = re.findall(r"(?:^|`)quantline ([^`\n#]+)", text, re.MULTILINE)
    assert [command.split()[0] for command in commands] == ["convert", "quantize", "init"]
    for command in commands:
        assert cli(*shlex.split(command)).exit_code == 0, command
    for target in re.findall(r"^make (\w+)", text, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


def test_every_link_in_the_docs_leads_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")):
        for link in re.findall(r"\]\(([^):]+)\)", page.read_text()):
            name, _, anchor = link.partition("#")
            path = page.parent / name if name else page
            assert path.exists(), (page.name, link)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
            slugs = [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
            assert not anchor or anchor in slugs, (page.name, link)
