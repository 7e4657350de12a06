name: qnn
description: Qualcomm's HTP, through QNN
note: The model follows the rules of QNN's HTP back end. Nothing here was run on such a device.
float_is_costly: true
recovers_in_16_bits: true
static_graph: true
accepts: [any_weights]

activations: {dtype: uint8, symmetric: false, others: [uint16], min_range: 0.0001}
weights: {granularity: channel, others: [uint8], limit_pairs: if_host_saturates}

layers:
  Conv: {}
  ConvTranspose: {}
  Gemm: {}
  MatMul: {}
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
  MatMul: {inputs: all, narrow_inputs: [1]}
  Mul: {inputs: all}
  ReduceMean: {}
  Relu: {}
  Softmax: {}
  Sub: {inputs: all}

  Sigmoid: {fixed: {uint16: {scale: 0.0000152587890625, zero_point: 0}}}
  Tanh: {fixed: {uint16: {scale: 0.000030517578125, zero_point: 32768}}}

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
