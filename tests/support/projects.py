"""A user's folder, with a model, samples and a config, and the command line run on it."""

import json
import zipfile
from importlib.resources import files

import numpy as np
import onnx
import yaml
from PIL import Image
from typer.testing import CliRunner

import quantline
from graphs import normal, run, sqnr
from quantline.cli import app


def cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def target_file(folder, **changes):
    """A copy of `cpu` for another machine, so that timings here play no part."""
    table = yaml.safe_load((files("quantline") / "targets" / "cpu.yaml").read_text())
    folder.mkdir(exist_ok=True)
    (folder / "chip.yaml").write_text(yaml.safe_dump(table | {"runs_here": False} | changes))
    return "chip.yaml"


def random_feed(model, seed):
    return {
        value.name: normal(*(d.dim_value or 1 for d in value.type.tensor_type.shape.dim), seed=seed)
        for value in model.graph.input
    }


def photo(seed, height=24, width=32):
    """Smooth, and unlike in its three channels."""
    coarse = np.random.default_rng(seed).integers(0, [256, 200, 120], (4, 4, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR))


def write_photos(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(count):
        Image.fromarray(photo(seed)).save(folder / f"{seed}.png")


def snapshot(folder):
    """The content of every file but the log."""
    paths = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".log"]
    return {path: path.read_bytes() for path in paths}


class Project:
    def __init__(self, folder, model, feed=None, count=36, **keys):
        self.folder, self.model = folder, model
        self.feed = feed or (lambda seed: random_feed(model, seed))
        self.model_path, self.config = folder / "model.onnx", folder / "config.yaml"
        self.output = folder / "model_output"
        self.quantized = self.output / "model_quantized_model.onnx"
        self.optimized = self.output / "model_optimized_float_model.onnx"
        folder.mkdir(exist_ok=True)
        onnx.save(model, self.model_path)
        names = list(self.feed(0))
        for seed in range(count):
            for name, array in self.feed(seed).items():
                (folder / name).mkdir(exist_ok=True)
                np.save(folder / name / f"{seed}.npy", array)
        self.keys = {"onnx_model": "model.onnx", "cal_data_dir": names, "effort": "fast"}
        self.configure(**keys)

    def configure(self, **keys):
        self.keys |= keys
        self.config.write_text(yaml.safe_dump(self.keys, sort_keys=False))

    def convert(self, **options):
        result = quantline.convert(self.config, **options)
        if result.model_path:
            onnx.checker.check_model(result.model_path, full_check=True)
        return result

    def read(self, kind):
        return json.loads((self.output / f"model_{kind}.json").read_text())

    def precisions(self):
        return {node["name"]: node["precision"] for node in self.read("report")["nodes"]}

    def outputs(self, index=0, count=8):
        """The float and the quantized output on samples that calibration never saw."""
        feeds = [self.feed(seed) for seed in range(1000, 1000 + count)]
        return tuple(
            np.stack([run(model, feed)[index] for feed in feeds])
            for model in (self.model, self.quantized)
        )

    def sqnr(self, index=0):
        return sqnr(*self.outputs(index))


def zipped(job, *folders, top=""):
    with zipfile.ZipFile(job.folder / "data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__MACOSX/._a", b"\0")
        for folder in folders:
            for path in (job.folder / folder).iterdir():
                archive.write(path, f"{top}{folder}/{path.name}")
