name: tensorrt
description: TensorRT 10 and 11, and TensorRT for RTX
backend: tensorrt
quantizes_skips: true

activations: {dtype: int8, symmetric: true}
weights: {granularity: channel, limit_pairs: if_host_saturates, bias: float32}

# Only the inputs of layers are quantized. The builder moves each Q up into the kernel before it.
layers:
  Conv: {float_output: true}
  ConvTranspose: {float_output: true}
  Gemm: {float_output: true}
  MatMul: {float_output: true}
  Gather: {integer_kernel: false}
