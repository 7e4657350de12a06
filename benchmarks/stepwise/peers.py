"""Quantize with one of onnxruntime's quantizers that need no samples."""

import argparse
from functools import partial
from pathlib import Path

import onnx
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.quantization.onnx_model import ONNXModel

from benchmarks.files import atomic
from benchmarks.machine import this_machine


def dynamic(source: Path, destination: Path) -> None:
    quantize_dynamic(
        source,
        destination,
        per_channel=True,
        weight_type=QuantType.QInt8,
        reduce_range=this_machine().int8_kernels_saturate,
        extra_options={"EnableSubgraph": True},
    )


def four_bits(source: Path, destination: Path, accuracy_level: int | None = None) -> None:
    """Rounds to nearest. At accuracy level 4, the kernel rounds activations to 8 bits too."""
    model = ONNXModel(onnx.load(source))
    model.replace_gemm_with_matmul()  # the quantizer passes over Gemm
    quantizer = MatMulNBitsQuantizer(
        model.model,
        block_size=32,
        accuracy_level=accuracy_level,
        op_types_to_quantize=("MatMul", "Gather"),
    )
    quantizer.process()
    onnx.save_model(quantizer.model.model, destination, format="protobuf")


PEERS = {
    "ort-dynamic": dynamic,
    "ort-nbits": four_bits,
    "ort-nbits-level4": partial(four_bits, accuracy_level=4),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    for path in ("model", "output"):
        parser.add_argument(path, type=Path)
    arguments = parser.parse_args()
    with atomic(arguments.output) as unfinished:
        PEERS[arguments.peer](arguments.model, unfinished)


if __name__ == "__main__":
    main()
