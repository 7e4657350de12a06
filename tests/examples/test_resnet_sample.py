"""The sample's own scripts and config, on random weights so that nothing is downloaded."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from graphs import normal, runtime_operators, weight
from projects import snapshot, write_photos

ROOT = Path(__file__).parents[2]


def resnet18_weights():
    weights = {"fc.weight": weight(1000, 512), "fc.bias": normal(1000)}

    def add(conv, norm, *shape):
        weights[f"{conv}.weight"] = weight(*shape, seed=len(weights))
        for part, value in {"weight": 1, "bias": 0.1, "running_mean": 0, "running_var": 1}.items():
            weights[f"{norm}.{part}"] = np.full(shape[0], value, np.float32)

    add("conv1", "bn1", 64, 3, 7, 7)
    for layer, (before, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        for block, inputs in ((f"layer{layer}.0", before), (f"layer{layer}.1", width)):
            add(f"{block}.conv1", f"{block}.bn1", width, inputs, 3, 3)
            add(f"{block}.conv2", f"{block}.bn2", width, width, 3, 3)
            if inputs != width:
                add(f"{block}.downsample.0", f"{block}.downsample.1", width, inputs, 1, 1)
    return weights


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "my checkout"
    ignore = shutil.ignore_patterns("*.onnx", "images", "calibration_data*")
    for folder in ("samples", "configs"):
        shutil.copytree(ROOT / folder, root / folder, ignore=ignore)
    return root


def script(checkout, name, *arguments, **variables):
    return subprocess.run(
        [checkout / "samples" / "resnet" / name, *arguments],
        env=os.environ | {"QUANTLINE_PYTHON": sys.executable} | variables,
        cwd=checkout.parent,
        capture_output=True,
        text=True,
    )


def test_the_sample_builds_a_small_model_whose_every_conv_is_an_integer_kernel(checkout, tmp_path):
    sample = checkout / "samples" / "resnet"
    save_file(resnet18_weights(), tmp_path / "weights.safetensors")
    assert script(checkout, "00_init.sh", RESNET_WEIGHTS="weights.safetensors").returncode == 0
    assert len(list((sample / "images").iterdir())) == 60
    before = snapshot(sample)
    assert script(checkout, "00_init.sh").returncode == 0
    assert snapshot(sample) == before

    write_photos(tmp_path / "mine", 6)
    assert script(checkout, "00_init.sh", "mine").returncode == 0
    assert script(checkout, "01_check.sh").returncode == 0
    assert script(checkout, "02_preprocess.sh").returncode == 0
    assert len(list((sample / "calibration_data_bgr_f32").glob("*.bin"))) == 6
    built = script(checkout, "03_build.sh", "--set", "effort=fast")
    assert built.returncode == 0, built.stderr
    assert "Verdict: good" in built.stdout

    quantized = checkout / "model_output" / "resnet" / "resnet18_quantized_model.onnx"
    assert quantized.stat().st_size <= 0.27 * (sample / "resnet18.onnx").stat().st_size
    kernels = runtime_operators(quantized)
    assert {name: count for name, count in kernels.items() if "Conv" in name} == {"QLinearConv": 20}


def test_a_failed_download_says_what_to_do(checkout, tmp_path):
    result = script(checkout, "00_init.sh", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "hub"))
    assert result.returncode == 2
    assert "RESNET_WEIGHTS=" in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(checkout.rglob("*.onnx"))
