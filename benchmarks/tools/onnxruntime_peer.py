"""Quantize with onnxruntime: per-channel int8 weights and uint8 activations."""

import argparse
import math
from pathlib import Path

from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod, QuantFormat, QuantType

from benchmarks.cache import Feed, SampleSet

STATIC_METHODS = {"minmax": CalibrationMethod.MinMax, "percentile": CalibrationMethod.Percentile}
PERCENTILE_STRIDE = 4


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples: SampleSet) -> None:
        self._samples = samples
        self.set_range(0, len(samples))

    def __len__(self) -> int:
        return len(self._samples)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._feeds = (self._samples[index] for index in range(start_index, end_index))

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for path in ("model", "calibration", "output"):
        parser.add_argument(path, type=Path)
    parser.add_argument("method", choices=[*STATIC_METHODS, "dynamic"])
    parser.add_argument("--7bit", dest="reduce_range", action="store_true", help="7-bit weights")
    arguments = parser.parse_args()

    weights = {
        "per_channel": True,
        "weight_type": QuantType.QInt8,
        "reduce_range": arguments.reduce_range,
    }
    if arguments.method == "dynamic":
        quantization.quantize_dynamic(arguments.model, arguments.output, **weights)
        return

    reader = Reader(SampleSet(arguments.calibration))
    # Percentile holds every activation of a stride at once. The stride must divide the count.
    strided = {"CalibStridedMinMax": math.gcd(len(reader), PERCENTILE_STRIDE)}
    quantization.quantize_static(
        arguments.model,
        arguments.output,
        reader,
        quant_format=QuantFormat.QDQ,
        activation_type=QuantType.QUInt8,
        calibrate_method=STATIC_METHODS[arguments.method],
        extra_options=strided if arguments.method == "percentile" else {},
        **weights,
    )


if __name__ == "__main__":
    main()
