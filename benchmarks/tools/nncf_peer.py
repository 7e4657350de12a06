"""Quantize with NNCF's post-training defaults: QDQ, per-channel int8 weights, bias correction."""

import argparse
from pathlib import Path

import nncf
import onnx

from benchmarks.cache import SampleSet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for path in ("model", "calibration", "output"):
        parser.add_argument(path, type=Path)
    parser.add_argument("--transformer", action="store_true")
    arguments = parser.parse_args()

    samples = SampleSet(arguments.calibration)
    quantized = nncf.quantize(
        onnx.load(arguments.model),
        nncf.Dataset(samples),
        subset_size=len(samples),
        model_type=nncf.ModelType.TRANSFORMER if arguments.transformer else None,
    )
    onnx.save(quantized, arguments.output)


if __name__ == "__main__":
    main()
