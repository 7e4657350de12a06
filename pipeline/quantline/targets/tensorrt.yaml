name: tensorrt
description: TensorRT 10 and 11, and TensorRT for RTX
backend: tensorrt
quantizes_skips: true
bytes_at_ports_only: true

# What its ONNX parser has no importer for. Where it is installed, the parser itself is asked too.
lacks: [
  AffineGrid, Bernoulli, BitShift, BitwiseAnd, BitwiseNot, BitwiseOr, BitwiseXor, CenterCropPad,
  Col2Im, Compress, ConcatFromSequence, DFT, Det, MaxRoiPool, MaxUnpool, MelWeightMatrix,
  Multinomial, Optional, OptionalGetElement, OptionalHasElement, SequenceAt, SequenceConstruct,
  SequenceEmpty, SequenceErase, SequenceInsert, SequenceLength, SequenceMap, SplitToSequence, Unique,
]

activations: {dtype: int8, symmetric: true}
weights: {granularity: channel, limit_pairs: if_host_saturates, bias: float32}

# Only the inputs of layers are quantized. The builder moves each Q up into the kernel before it.
layers:
  Conv: {float_output: true}
  ConvTranspose: {float_output: true}
  Gemm: {float_output: true}
  MatMul: {float_output: true}
  Gather: {integer_kernel: false}
  LSTM: {integer_kernel: false}
  GRU: {integer_kernel: false}
  RNN: {integer_kernel: false}
