"""ImageNet photos from a folder, as classifier inputs."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from benchmarks.errors import BenchmarkError
from benchmarks.files import digest

SHORT_SIDE = 256
CROP = 224
SUFFIXES = {".jpg", ".jpeg", ".png"}
LAYOUT = "--photos needs calibration/, evaluation/ and labels.txt (lines of `file class-index`)"


@dataclass(frozen=True)
class Photos:
    calibration: list[Path]
    evaluation: list[Path]
    labels: list[int]

    def fingerprint(self) -> str:
        return f"{digest(*self.calibration)}\n{digest(*self.evaluation)}\n{self.labels}\n"


def find_photos(root: Path) -> Photos:
    calibration, evaluation = _images(root / "calibration"), _images(root / "evaluation")
    labels_file = root / "labels.txt"
    try:
        lines = filter(str.strip, labels_file.read_text().splitlines())
        classes = {name: int(index) for name, index in (line.rsplit(None, 1) for line in lines)}
    except (OSError, ValueError) as error:
        raise BenchmarkError(f"Cannot read {labels_file} ({error}); {LAYOUT}.") from None
    for path in evaluation:
        if path.name not in classes:
            raise BenchmarkError(f"{labels_file} has no line for {path.name}; add one.")
    return Photos(calibration, evaluation, [classes[path.name] for path in evaluation])


def _images(folder: Path) -> list[Path]:
    paths = sorted(path for path in folder.glob("*") if path.suffix.lower() in SUFFIXES)
    if not paths:
        raise BenchmarkError(f"No images in {folder}; {LAYOUT}.")
    return paths


def central_crop(path: Path) -> np.ndarray:
    """RGB in [0, 1], channels last."""
    image = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
    if image is None:
        raise BenchmarkError(f"{path} is not a readable image; replace or remove it.")
    scale = SHORT_SIDE / min(image.shape[:2])
    height, width = (round(side * scale) for side in image.shape[:2])
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    image = cv2.resize(image, (width, height), interpolation=method)
    top, left = (height - CROP) // 2, (width - CROP) // 2
    return image[top : top + CROP, left : left + CROP] / 255
