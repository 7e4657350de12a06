"""Compiles ResNet-18 for an NVIDIA GPU in four ways: CUDA and TensorRT, each float and int8.

Run 00_init.sh and `make compilers` first. Building needs no GPU; with one, each result is run.
"""

import argparse
from pathlib import Path

import numpy as np
import skimage.color
import skimage.io

import quantline
from quantline import transformers as t

SAMPLE = Path(__file__).parent
CHAIN = [
    t.ShortSideResizeTransformer(256),
    t.CenterCropTransformer(224),
    t.HWC2CHWTransformer(),
    t.RGB2BGRTransformer(),
    t.MeanTransformer([103.53, 116.28, 123.675]),
]
SCALES = np.array([0.017429, 0.017507, 0.017125], np.float32).reshape(3, 1, 1)


class Photos:
    """Indexable, as a PyTorch data set is."""

    def __init__(self, folder: Path) -> None:
        self.paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        image = skimage.io.imread(self.paths[index])
        images = [skimage.color.gray2rgb(image) if image.ndim == 2 else image[:, :, :3]]
        for transformer in CHAIN:
            images = transformer(images)
        return images[0] * SCALES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", help="such as sm_86; by default this machine's GPU")
    parser.add_argument("--output", type=Path, default=SAMPLE.parents[1] / "model_output" / "gpu")
    arguments = parser.parse_args()
    photos = Photos(SAMPLE / "images")

    cuda_float = quantline.from_onnx(SAMPLE / "resnet18.onnx")

    cuda_int8 = cuda_float.copy()
    cuda_int8.calibrate(photos)
    cuda_int8.quantize(target="cuda")

    tensorrt_float = cuda_float.copy()
    tensorrt_float.partition_for_tensorrt()

    tensorrt_int8 = tensorrt_float.copy()
    tensorrt_int8.calibrate(photos)  # compile quantizes it

    models = {
        "cuda_float": cuda_float,
        "cuda_int8": cuda_int8,
        "tensorrt_float": tensorrt_float,
        "tensorrt_int8": tensorrt_int8,
    }
    for name, model in models.items():
        folder = model.compile(
            target="cuda",
            output_path=arguments.output / name,
            force_overwrite=True,
            arch=arguments.arch,
            shapes={"data": (1, 3, 224, 224)},
        )
        print(f"{folder}: {model.report.verdict if model.report else 'float'}")
        try:
            (logits,) = quantline.load(folder).run(photos[0][None])
            print(f"  {photos.paths[0].name} is class {logits.argmax()}")
        except quantline.QuantlineError as error:
            print(f"  not run: {error}")


if __name__ == "__main__":
    main()
