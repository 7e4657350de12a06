name: tflite
description: LiteRT and TFLite Micro, by TensorFlow Lite's 8-bit specification
note: Nothing here was run on a board.
backend: litert
float_is_costly: true
strict_scales: true
pair_for_each_reader: true
io_types: [uint8]

activations: {dtype: int8, symmetric: false, others: [int16], symmetric_if_wide: true}
weights: {granularity: channel, narrow: true, limit_pairs: if_host_saturates}

layers:
  Conv: {}
  ConvTranspose: {}
  Gemm: {}
  MatMul: {}
  Gather: {integer_kernel: false}

fused_activations: [Relu, Clip]

operators:
  Add: {inputs: all}
  Clip: {}
  Gelu: {}
  GlobalAveragePool: {}
  HardSigmoid: {}
  HardSwish: {}
  LeakyRelu: {}
  MatMul: {inputs: all}
  Mul: {inputs: all}
  PRelu: {}
  ReduceMean: {}
  ReduceSum: {}
  Relu: {}
  Sub: {inputs: all}

  Abs: {on_request: true}
  Elu: {on_request: true, narrow_result: true, only_if: {alpha: 1}}
  Exp: {on_request: true}
  Log: {on_request: true}
  Pow: {on_request: true}
  Sqrt: {on_request: true}

  LogSoftmax: {narrow_result: true, fixed: {int8: {scale: 0.0625, zero_point: 127}}}
  Sigmoid: &unit
    fixed:
      int8: {scale: 0.00390625, zero_point: -128}
      int16: {scale: 0.000030517578125, zero_point: 0}
  Softmax: *unit
  Tanh:
    fixed:
      int8: {scale: 0.0078125, zero_point: 0}
      int16: {scale: 0.000030517578125, zero_point: 0}

  Concat: {inputs: all, shares_scale: true}
  Max: {inputs: all, shares_scale: true}
  Min: {inputs: all, shares_scale: true}

  AveragePool: {keeps_scale: true}
  DepthToSpace: {keeps_scale: true}
  Expand: {keeps_scale: true}
  Flatten: {keeps_scale: true}
  Gather: {keeps_scale: true}
  GlobalMaxPool: {keeps_scale: true}
  Identity: {keeps_scale: true}
  MaxPool: {keeps_scale: true}
  Pad: {keeps_scale: true}
  ReduceMax: {keeps_scale: true}
  ReduceMin: {keeps_scale: true}
  Reshape: {keeps_scale: true}
  Resize: {keeps_scale: true}
  Slice: {keeps_scale: true}
  SpaceToDepth: {keeps_scale: true}
  Split: {keeps_scale: true}
  Squeeze: {keeps_scale: true}
  Tile: {keeps_scale: true}
  Transpose: {keeps_scale: true}
  Unsqueeze: {keeps_scale: true}
