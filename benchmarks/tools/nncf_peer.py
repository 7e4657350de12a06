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
    parser.add_argument("--7bit", dest="seven_bits", action="store_true", help="7-bit weights")
    arguments = parser.parse_args()

    overflow_fix = nncf.OverflowFix.ENABLE if arguments.seven_bits else None
    samples = SampleSet(arguments.calibration)
    quantized = nncf.quantize(
        onnx.load(arguments.model),
        nncf.Dataset(samples),
        subset_size=len(samples),
        model_type=nncf.ModelType.TRANSFORMER if arguments.transformer else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=overflow_fix),
    )
    onnx.save(quantized, arguments.output)


if __name__ == "__main__":
    main()
