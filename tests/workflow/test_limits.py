"""Samples and batches beyond the limits, and paths that the operating system refuses."""

import errno
import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import quantline
from graphs import build, normal, weight
from projects import cli, write_photos

HUGE = "x:(1,3,100000,100000)"
IMAGES = ["--set=cal_data_dir=photos", "--set=preprocess_on=true", "--set=input_type_train=rgb"]
VALUES, BATCH = "the limit is 500,000,000", "the limit is 8,192"


def conv(shape):
    text = f"(float[{shape}] x) => (float[A, 4, B, C] y) {{ y = Conv(x, k) }}"
    return build(text, k=weight(4, 3, 1, 1))


@pytest.fixture
def job(project, monkeypatch):
    job = project(conv("N, 3, H, W"), lambda n: {"x": normal(1, 3, 2, 2, seed=n)}, 2, target="arm")
    monkeypatch.chdir(job.folder)
    return job


def convert(*settings):
    return ["convert", "config.yaml", *(f"--set={setting}" for setting in settings)]


@pytest.mark.parametrize(
    ("command", "phrase"),
    [
        (convert("input_shape=1x3x100000x100000", "calibration_type=skip"), VALUES),
        (convert("input_shape=1x3x100000x100000") + IMAGES, VALUES),
        (convert("input_shape=1x3x1000x1000", "input_batch=200"), VALUES),
        (convert("cal_data_dir=large", "input_batch=8000"), VALUES),
        (convert("transformers=[{Resize: {target_size: 100000}}]") + IMAGES, "500,000,000"),
        (convert("input_batch=1000000000"), BATCH),
        (convert("input_shape=100000x3x2x2"), BATCH),
        (convert("input_shape=100000x3x2x2") + IMAGES, BATCH),
        (["quantize", "model.onnx", "-u", "-m", HUGE], VALUES),
        (["quantize", "huge.onnx", "-u"], VALUES),
        (["compile", "model.onnx", "--target=cpu", "-oout", "-sH:15000", "-sW:15000"], VALUES),
        (["compile", "huge.onnx", "--target=cpu", "-oout"], VALUES),
        (["tools", "convert_fp32_to_fp16", "model.onnx", "out.onnx", "-m", HUGE], VALUES),
        (["tools", "convert_fp32_to_fp16", "huge.onnx", "out.onnx"], VALUES),
    ],
)
def test_a_sample_or_batch_beyond_the_limit_is_refused(job, command, phrase):
    onnx.save(conv("1, 3, 100000, 100000"), "huge.onnx")
    write_photos(job.folder / "photos", 1)
    (job.folder / "large").mkdir()
    np.save("large/0.npy", normal(1, 3, 150, 150))
    result = cli(*command)
    assert (result.exit_code, phrase in result.stderr) == (2, True), result.output


@pytest.mark.parametrize(
    "command",
    [
        ["quantize", "model.onnx", "-u"],
        ["compile", "model.onnx", "--target=cpu", "-oout"],
        ["tools", "convert_fp32_to_fp16", "model.onnx", "out.onnx"],
    ],
)
def test_a_sample_that_memory_cannot_hold_is_bad_input(job, monkeypatch, command):
    monkeypatch.setattr("quantline.data.random.RandomReader.read", lambda *_: np.empty(2**60, "i1"))
    result = cli(*command)
    assert (result.exit_code, "not enough memory" in result.stderr) == (2, True)


def converting(key):
    return lambda path: quantline.convert("config.yaml", overrides=[f"{key}={path}"])


DOORS = {
    "config": quantline.convert,
    **{key: converting(key) for key in ("onnx_model", "working_dir", "cal_data_dir", "data_dir")},
    "from_onnx": quantline.from_onnx,
    "io_quantization": quantline.io_quantization,
    "load": quantline.load,
    "save": lambda path: quantline.from_onnx("model.onnx").save(path),
    "compile": lambda path: quantline.from_onnx("model.onnx").compile("cpu", output_path=path),
}


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("path", ["n" * 300, "config.yaml/inner", "loop/inner"], ids=len)
def test_a_path_that_the_system_refuses_is_named(job, door, path):
    Path("loop").symlink_to("loop")
    with pytest.raises(quantline.QuantlineError, match=re.escape(path.partition("/")[0])):
        DOORS[door](path)


def test_a_read_only_folder_that_holds_a_report_is_named(job, monkeypatch):
    job.convert(until="prepare")
    (job.output / "model_report.html").touch()
    real = Path.unlink

    def unlink(path, **options):  # the superuser may write anywhere, so a mode would show nothing
        if path.parent == job.output and path.exists():
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
        real(path, **options)

    monkeypatch.setattr(Path, "unlink", unlink)
    with pytest.raises(quantline.QuantlineError, match=r"model_report\.html: Permission denied"):
        job.convert()
