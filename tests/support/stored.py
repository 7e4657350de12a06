"""Writes a copy of each file format, for tests/data/stored. A released folder never changes.

For a new format version: `python tests/support/stored.py tests/data/stored/v2`.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import yaml

from graphs import batch_norm, build, normal, weight
from projects import Project, cli, write_photos


def untidy_net():
    """Constant folding, padding, batch norm, a scale and a HardSwish all have work here."""
    return build(
        """(float[1, 3, 8, 8] x) => (float[1, 5] y) {
            pads = Constant<value_ints = [0, 0, 1, 1, 0, 0, 1, 1]>()
            padded = Pad(x, pads)
            stem = Conv(padded, w1)
            norm = BatchNormalization(stem, gamma, beta, mean, variance)
            shifted = Add(norm, three)
            clipped = Clip(shifted, zero, six)
            gated = Mul(norm, clipped)
            swish = Div(gated, six)
            same = Identity(swish)
            inner = Conv(same, w2, b2)
            halved = Mul(inner, half)
            act = Relu(halved)
            pool = GlobalAveragePool(act)
            flat = Flatten(pool)
            turned = Transpose(w3)
            y = MatMul(flat, turned)
        }""",
        w1=weight(8, 3, 3, 3),
        w2=weight(8, 8, 1, 1),
        b2=normal(8),
        w3=weight(5, 8),
        zero=0.0,
        half=0.5,
        three=3.0,
        six=6.0,
        **batch_norm(8),
    )


def image_config(folder, count):
    """For `model.onnx` in the folder: `preprocess` writes `samples/` from `count` photos."""
    write_photos(folder / "photos", count)
    keys = {
        "onnx_model": "model.onnx",
        "input_type_train": "rgb",
        "input_layout_train": "NCHW",
        "src_dir": "photos",
        "cal_data_dir": "samples",
        "cal_data_type": "uint8",
    }
    (folder / "images.yaml").write_text(yaml.safe_dump(keys))
    return folder / "images.yaml"


def write(folder, scratch):
    def command(*arguments):
        result = cli(*arguments)
        assert result.exit_code == 0, result.output

    job = Project(scratch, untidy_net(), target="arm", effort="default")
    job.convert()
    folder.mkdir(parents=True)
    shutil.copy(job.model_path, folder)
    for name in ("model_plan.json", "model_report.json"):
        text = (job.output / name).read_text("utf-8")
        (folder / name).write_text(text.replace(f"{scratch}/", ""), "utf-8")
    command("inspect", job.quantized, "--stamp", "-o", folder / "stamped.onnx")
    command("compile", job.model_path, "--target", "cpu", "-o", folder / "compiled")
    command("preprocess", image_config(scratch, 3))
    shutil.copytree(scratch / "samples", folder / "samples")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write(Path(sys.argv[1]), Path(name).resolve())
