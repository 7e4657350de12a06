name: tflite
description: TensorFlow Lite's 8-bit specification, as onnx2quant writes it for onnx2tflite
note: The model follows TFLite's 8-bit rules. It was not run through a converter to .tflite.
float_is_costly: true
strict_scales: true
pair_for_each_reader: true
io_types: [uint8]

activations: {dtype: int8, symmetric: false}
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
  HardSwish: {}
  LeakyRelu: {}
  MatMul: {inputs: all}
  Mul: {inputs: all}
  ReduceMean: {}
  ReduceSum: {}
  Relu: {}
  Sub: {inputs: all}

  LogSoftmax: {fixed: {int8: {scale: 0.0625, zero_point: 127}}}
  LpNormalization: {fixed: {int8: {scale: 0.0078125, zero_point: 0}}}
  Sigmoid: {fixed: {int8: {scale: 0.00390625, zero_point: -128}}}
  Softmax: {fixed: {int8: {scale: 0.00390625, zero_point: -128}}}
  Tanh: {fixed: {int8: {scale: 0.0078125, zero_point: 0}}}

  Concat: {inputs: all, shares_scale: true}
  Max: {inputs: all, shares_scale: true}
  Min: {inputs: all, shares_scale: true}

  AveragePool: {keeps_scale: true}
  DepthToSpace: {keeps_scale: true}
  Expand: {keeps_scale: true}
  Flatten: {keeps_scale: true}
  Gather: {keeps_scale: true}
  GatherND: {keeps_scale: true}
  GlobalAveragePool: {keeps_scale: true}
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
