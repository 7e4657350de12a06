name: qnn
description: Qualcomm's HTP, through QNN
note: The model follows the rules of QNN's HTP back end. Nothing here was run on such a device.
float_is_costly: true
prefers_integers: true
recovers_in_16_bits: true
one_type_per_node: true
static_graph: true
accepts: [any_weights]

# Those that onnxruntime's QNN provider has a builder for, and two that it removes first.
has_only: [
  Abs, Add, And, ArgMax, ArgMin, Asin, Atan, AveragePool, BatchNormalization, Cast, Ceil, Clip,
  Concat, Conv, ConvTranspose, Cos, CumSum, DepthToSpace, DequantizeLinear, Div, Einsum, Elu, Equal,
  Exp, Expand, Flatten, Floor, Gather, GatherElements, GatherND, Gelu, Gemm, GlobalAveragePool,
  GlobalMaxPool, Greater, GreaterOrEqual, GridSample, HardSigmoid, HardSwish, InstanceNormalization,
  LRN, LSTM, LayerNormalization, LeakyRelu, Less, LessOrEqual, Log, LogSoftmax, LpNormalization,
  MatMul, Max, MaxPool, Mean, Min, Mod, Mul, Neg, Not, Or, PRelu, Pad, Pow, QuantizeLinear,
  RMSNormalization, Reciprocal, ReduceL2, ReduceMax, ReduceMean, ReduceMin, ReduceProd, ReduceSum,
  Relu, Reshape, Resize, Round, STFT, ScatterElements, ScatterND, Sigmoid, Sign, Sin, Slice, Softmax,
  SpaceToDepth, Split, Sqrt, Squeeze, Sub, Sum, Tanh, ThresholdedRelu, Tile, TopK, Transpose,
  Unsqueeze, Where, Dropout, Identity,
]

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
  PRelu: {inputs: all}
  ReduceMean: {}
  Relu: {}
  Softmax: {}
  Sub: {inputs: all}

  InstanceNormalization: {inputs: norm, narrow_inputs: [1]}
  LayerNormalization: {inputs: norm, narrow_inputs: [1]}

  Abs: {on_request: true}
  ArgMax: {on_request: true}
  ArgMin: {on_request: true}
  Cos: {on_request: true}
  Div: {on_request: true, inputs: all}
  Elu: {on_request: true}
  Equal: {on_request: true, inputs: all}
  Exp: {on_request: true}
  Greater: {on_request: true, inputs: all}
  GreaterOrEqual: {on_request: true, inputs: all}
  Less: {on_request: true, inputs: all}
  LessOrEqual: {on_request: true, inputs: all}
  Log: {on_request: true}
  LogSoftmax: {on_request: true}
  LpNormalization: {on_request: true, only_if: {p: 2}}
  Max: {on_request: true, inputs: all}
  Min: {on_request: true, inputs: all}
  Neg: {on_request: true}
  ReduceMax: {on_request: true}
  ReduceMin: {on_request: true}
  ReduceSum: {on_request: true}
  Sin: {on_request: true}
  Sqrt: {on_request: true}
  Where: {on_request: true, inputs: all}

  Sigmoid: {fixed: {uint16: {scale: 0.0000152587890625, zero_point: 0}}}
  Tanh: {fixed: {uint16: {scale: 0.000030517578125, zero_point: 32768}}}

  DepthToSpace: {keeps_scale: true}
  Expand: {keeps_scale: true}
  Flatten: {keeps_scale: true}
  Gather: {keeps_scale: true}
  GlobalMaxPool: {keeps_scale: true}
  Identity: {keeps_scale: true}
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
