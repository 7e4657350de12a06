"""Converters. Each is a module with a function of the same name, and a command."""

import sys

from quantline.tools._telemetry import turn_telemetry_off

# `python -m` imports this package before the tool, which imports onnxruntime.
if sys.argv[:1] == ["-m"] and any(f"{__name__}." in word for word in sys.orig_argv):
    turn_telemetry_off()

NAMES = {
    "convert_fp32_to_bf16": "float32 to bfloat16",
    "convert_fp16_to_bf16": "float16 to bfloat16",
    "convert_fp32_to_bfp16": "float32 to block floating point",
    "convert_fp16_to_bfp16": "float16 to block floating point",
    "convert_fp16_to_fp32": "float16 to float32",
    "convert_fp32_to_fp16": "float32 to float16, but for what would overflow",
    "convert_nchw_to_nhwc": "Inputs and outputs with channels last",
    "convert_a8w8_npu_to_a8w8_cpu": "An NPU model's int8 biases to int32",
    "convert_u16u8_to_u8u8": "16-bit activations to 8-bit",
    "replace_inf_weights": "Infinite constants to finite ones",
    "random_quantize": "Quantize on random data, to try speed and size",
    "evaluate": "Compare two folders of images or arrays",
}
