name: cpu
description: onnxruntime on a CPU like this machine's
backend: onnxruntime
runs_here: true
accepts: [integer_operators, per_axis_activations, any_bias, any_weights]

# On x86, onnxruntime has fast kernels for uint8 activations only.
activations: {dtype: uint8, symmetric: false, others: [int8, int16, uint16]}
weights: {granularity: channel, others: [uint8, int4, int16], limit_pairs: if_host_saturates}

layers:
  Conv: {}
  Gemm: {float_output: true, dynamic: true}
  MatMul: {float_output: true, dynamic: true}
  ConvTranspose: {integer_kernel: false}
  Gather: {integer_kernel: false}
  LSTM: {dynamic: true}
  GRU: {dynamic: true}
  RNN: {dynamic: true}

fused_activations: [Relu, Clip]

operators:
  Add: {inputs: all}
  AveragePool: {}
  Concat: {inputs: all}
  GlobalAveragePool: {}
  LeakyRelu: {}
  MatMul: {inputs: all}
  Mul: {inputs: all}
  Sigmoid: {}

  DepthToSpace: {keeps_scale: true}
  Expand: {keeps_scale: true}
  Flatten: {keeps_scale: true}
  Gather: {keeps_scale: true}
  MaxPool: {keeps_scale: true}
  Reshape: {keeps_scale: true}
  Resize: {keeps_scale: true, only_if: {mode: nearest}}
  Slice: {keeps_scale: true}
  Split: {keeps_scale: true}
  Squeeze: {keeps_scale: true}
  Tile: {keeps_scale: true}
  Transpose: {keeps_scale: true}
  Unsqueeze: {keeps_scale: true}
