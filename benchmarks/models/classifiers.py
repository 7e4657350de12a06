"""ResNets, MobileNets and ViT-B/16 on ImageNet photos."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.cache import Feed, ModelFolder
from benchmarks.errors import BenchmarkError
from benchmarks.files import write_json
from benchmarks.models.exporting import export
from benchmarks.models.photos import CROP, Photos, central_crop

RESNET18_BUILDER = Path(__file__).parents[2] / "samples" / "resnet" / "build_model.py"
EXPORTED_INPUT = "pixel_values"


@dataclass(frozen=True)
class Preprocessing:
    input_name: str
    rgb_mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    rgb_deviation: tuple[float, float, float] = (0.229, 0.224, 0.225)
    bgr: bool = False

    def feed(self, photo: Path) -> Feed:
        planes = ((central_crop(photo) - self.rgb_mean) / self.rgb_deviation).transpose(2, 0, 1)
        return {self.input_name: (planes[::-1] if self.bgr else planes)[None].astype(np.float32)}


def prepare_resnet18(folder: ModelFolder, photos: Photos) -> None:
    command = [sys.executable, str(RESNET18_BUILDER), str(folder.float_model)]
    if subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode:
        raise BenchmarkError(f"{RESNET18_BUILDER} failed; its message is above.")
    _write_samples(folder, photos, Preprocessing("data", bgr=True))


def prepare_resnet50(folder: ModelFolder, photos: Photos) -> None:
    _export("microsoft/resnet-50", folder.float_model)
    _write_samples(folder, photos, Preprocessing(EXPORTED_INPUT))


def prepare_mobilenet(repository: str, folder: ModelFolder, photos: Photos) -> None:
    from benchmarks.models.mobilenets import MobileNet  # PyTorch takes seconds to load

    example = {EXPORTED_INPUT: np.zeros((1, 3, CROP, CROP), np.float32)}
    export(MobileNet(repository), example, ["logits"], folder.float_model)
    _write_samples(folder, photos, Preprocessing(EXPORTED_INPUT))


def prepare_vit(folder: ModelFolder, photos: Photos) -> None:
    _export("google/vit-base-patch16-224", folder.float_model)
    _write_samples(folder, photos, Preprocessing(EXPORTED_INPUT, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)))


def _write_samples(folder: ModelFolder, photos: Photos, preprocessing: Preprocessing) -> None:
    folder.calibration.write(map(preprocessing.feed, photos.calibration))
    folder.evaluation.write(map(preprocessing.feed, photos.evaluation))
    write_json(folder.labels_file, photos.labels)


def _export(repository: str, destination: Path) -> None:
    from transformers import AutoModelForImageClassification  # takes seconds to load

    model = AutoModelForImageClassification.from_pretrained(repository, attn_implementation="eager")
    example = {EXPORTED_INPUT: np.zeros((1, 3, CROP, CROP), np.float32)}
    export(
        model,
        example,
        ["logits"],
        destination,
        {name: {0: "batch"} for name in (*example, "logits")},
    )
