"""Time Quantline's sample writer against a plain one-thread scikit-image script."""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import skimage.color
import skimage.io
import skimage.transform
import skimage.util
from PIL import Image

import quantline
from benchmarks.errors import BenchmarkError
from quantline.data.listing import list_images
from quantline.parallel import CORES, WORKERS

CONFIG = Path(__file__).parents[1] / "configs" / "resnet.yaml"
PHOTO_COUNT = 100
SHORT_SIDE, CROP = 256, 224
REQUIRED_RATIO = 1.5
TOLERANCE = 0.1  # in levels of 0–255

# Writing samples reads only the model's input, so this spares the download of a ResNet.
MODEL = """
<ir_version: 8, opset_import: ["": 17]>
pool (float[1, 3, 224, 224] data) => (float[1, 3, 1, 1] mean) { mean = GlobalAveragePool(data) }
"""


def write_with_scikit_image(photos: Sequence[Path], folder: Path) -> None:
    """The config's chain: in float32, and without the slow anti-aliasing that OpenCV lacks too."""
    folder.mkdir()
    for number, path in enumerate(photos):
        image = skimage.util.img_as_float32(skimage.io.imread(path))
        if image.ndim == 2:
            image = skimage.color.gray2rgb(image)
        height, width = (side * SHORT_SIDE // min(image.shape[:2]) for side in image.shape[:2])
        # A plane at a time: given HWC, scikit-image interpolates in 3-D, which is slower.
        planes = [
            skimage.transform.resize(
                image[:, :, channel], (height, width), 1, "edge", clip=False, anti_aliasing=False
            )
            for channel in (2, 1, 0)
        ]
        top, left = (height - CROP) // 2, (width - CROP) // 2
        sample = np.stack(planes)[:, top : top + CROP, left : left + CROP] * 255
        sample.tofile(folder / f"{number:04}.bin")


def write_with_quantline(source: Path, model: Path, folder: Path) -> None:
    """All that `quantline preprocess` does, including its hashing and checking of samples."""
    paths = {"onnx_model": model, "src_dir": source, "cal_data_dir": folder}
    overrides = [f"{key}={path}" for key, path in paths.items()]
    quantline.convert(CONFIG, overrides=overrides, until="preprocess")


def require_plain(photos: Sequence[Path]) -> None:
    for path in photos:
        with Image.open(path) as image:
            if image.mode not in ("RGB", "L") or image.getexif().get(274, 1) not in (0, 1):
                raise BenchmarkError(
                    f"{path} is not upright RGB or gray, so the plain script would misread it."
                )


def largest_difference(first: Path, second: Path) -> float:
    pairs = zip(sorted(first.glob("*.bin")), sorted(second.glob("*.bin")), strict=True)
    return max(
        float(np.abs(np.fromfile(one, np.float32) - np.fromfile(other, np.float32)).max())
        for one, other in pairs
    )


def compare(source: Path, rounds: int, scratch: Path) -> float:
    """Print the median times, and return the median of the rounds' ratios."""
    photos = list_images(source, PHOTO_COUNT).files
    require_plain(photos)
    model = scratch / "model.onnx"
    onnx.save(onnx.parser.parse_model(MODEL), model)
    writers: dict[str, Callable[[Path], None]] = {
        "scikit-image": lambda folder: write_with_scikit_image(photos, folder),
        "Quantline": lambda folder: write_with_quantline(source, model, folder),
    }
    for name, write in writers.items():  # also loads the libraries and fills the file cache
        write(scratch / name)
    difference = largest_difference(*(scratch / name for name in writers))
    if not difference <= TOLERANCE:
        raise BenchmarkError(f"The two sets of samples differ by up to {difference:.3g} of 255.")

    wall: dict[str, list[float]] = {name: [] for name in writers}
    cpu: dict[str, list[float]] = {name: [] for name in writers}
    for turn in range(rounds):
        for name in sorted(writers, reverse=bool(turn % 2)):
            with tempfile.TemporaryDirectory(dir=scratch) as parent:
                start, cpu_start = time.perf_counter(), time.process_time()
                writers[name](Path(parent) / "samples")
                wall[name].append(time.perf_counter() - start)
                cpu[name].append(time.process_time() - cpu_start)

    print(f"{len(photos)} photos; {CORES} cores, {WORKERS} workers; medians of {rounds} rounds")
    for name in writers:
        seconds, busy = statistics.median(wall[name]), statistics.median(cpu[name])
        print(f"{name:13}{seconds:6.2f} s, {busy:.2f} s of CPU")
    ratios = np.divide(wall["scikit-image"], wall["Quantline"])
    print(f"Ratio: {np.median(ratios):.2f}× ({ratios.min():.2f} to {ratios.max():.2f})")
    print(f"Largest difference: {difference:.3g} of 255")
    return float(np.median(ratios))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, required=True, help="holds a calibration/ folder")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1.")
    source = arguments.photos.absolute() / "calibration"
    try:
        with tempfile.TemporaryDirectory() as scratch:
            ratio = compare(source, arguments.rounds, Path(scratch))
    except (BenchmarkError, quantline.QuantlineError, OSError) as error:
        print(error, file=sys.stderr)
        return 2
    if ratio < REQUIRED_RATIO:
        print(f"That is below the required {REQUIRED_RATIO}×.", file=sys.stderr)
    return int(ratio < REQUIRED_RATIO)


if __name__ == "__main__":
    sys.exit(main())
