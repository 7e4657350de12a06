name: bpu
description: Horizon's BPU, which `march` selects
note: >-
  These figures are a forecast: the vendor's compiler takes a float model, and quantizes it with
  its own ranges and rounding. Nothing here was run on a board.
takes_float_model: true
float_is_costly: true
recovers_in_16_bits: true
max_fused_opset: 19

# The manual has these neither on the BPU nor in its runtime for the CPU.
lacks: [
  BitShift, Compress, ConcatFromSequence, Det, Hardmax, If, RandomNormal, RandomNormalLike, Scan,
  SequenceAt, SequenceConstruct, SequenceEmpty, SequenceErase, SequenceInsert, SequenceLength,
  Shrink, SplitToSequence, Unique,
]

activations: {dtype: int8, symmetric: true, others: [int16], may_be_asymmetric: true}
weights: {granularity: channel, others: [int16], limit_pairs: if_host_saturates}

# A last layer hands over its 32-bit sums, so its result is not rounded.
layers:
  Conv: {float_output: unless_needed}
  ConvTranspose: {float_output: unless_needed}
  Gemm: {float_output: unless_needed}
  MatMul: {float_output: unless_needed}
  Gather: {integer_kernel: false}

fused_activations: [Relu, Clip]

operators:
  Add: {inputs: all}
  AveragePool: {}
  Clip: {}
  Concat: {inputs: all}
  Gelu: {}
  GlobalAveragePool: {}
  HardSigmoid: {}
  HardSwish: {}
  LeakyRelu: {}
  MatMul: {inputs: all}
  Mul: {inputs: all}
  PRelu: {}
  ReduceMean: {}
  Relu: {}
  Sigmoid: {}
  Softplus: {}
  Sub: {inputs: all}
  Tanh: {}

  Exp: {on_request: true}
  LayerNormalization: {on_request: true}
  ReduceSum: {on_request: true}
  Softmax: {on_request: true}

  DepthToSpace: {keeps_scale: true}
  Expand: {keeps_scale: true}
  Flatten: {keeps_scale: true}
  Gather: {keeps_scale: true}
  GlobalMaxPool: {keeps_scale: true}
  MaxPool: {keeps_scale: true}
  Pad: {keeps_scale: true}
  Reshape: {keeps_scale: true}
  Resize: {keeps_scale: true}
  Slice: {keeps_scale: true}
  SpaceToDepth: {keeps_scale: true}
  Split: {keeps_scale: true}
  Squeeze: {keeps_scale: true}
  Tile: {keeps_scale: true}
  Transpose: {keeps_scale: true}
  Unsqueeze: {keeps_scale: true}
