"""Google's ai-edge-quantizer, with its static 8-bit recipe, on Quantline's float .tflite file."""

import argparse
from pathlib import Path

from ai_edge_quantizer import qtyping, quantizer, recipe

from benchmarks.cache import SampleSet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "samples", "output"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    peer = quantizer.Quantizer(str(arguments.model), recipe.static_wi8_ai8())
    # Float inputs and outputs, as the other files of the benchmark have.
    for port in (qtyping.TFLOperationName.INPUT, qtyping.TFLOperationName.OUTPUT):
        peer.update_quantization_recipe(".*", port, algorithm_key="no_quantize")
    ranges = peer.calibrate({"serving_default": SampleSet(arguments.samples)})
    arguments.output.write_bytes(peer.quantize(ranges).quantized_model)


if __name__ == "__main__":
    main()
