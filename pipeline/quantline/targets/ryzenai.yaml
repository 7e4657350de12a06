name: ryzenai
description: The NPU of AMD Ryzen AI, in its XINT8 scheme
note: The model follows Quark's XINT8 rules. Nothing here was run on such an NPU.
approximates: true
float_is_costly: true
strict_scales: true

activations: {dtype: uint8, symmetric: true, others: [int8], power_of_two: true}
weights: {granularity: tensor, may_be_per_channel: false, power_of_two: true, bias: int8}
shifts:
  {layer: [0, 16], bias: 15, leaky_bias: 0, add_inputs: 7, add: [-7, 25], mul: [0, 32],
   swish: [0, 15], gate_input: [0, 15]}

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
  HardSwish: {}
  LeakyRelu: {}
  MatMul: {inputs: all}
  Mul: {inputs: all}
  ReduceMean: {}
  Relu: {}
  Sub: {inputs: all}

  HardSigmoid: &gate
    fixed: {uint8: {scale: 0.0078125, zero_point: 128}, int8: {scale: 0.0078125, zero_point: 0}}
  Sigmoid: *gate

  Concat: {inputs: all, shares_scale: true}

  AveragePool: {keeps_scale: true}
  DepthToSpace: {keeps_scale: true}
  Flatten: {keeps_scale: true}
  GlobalAveragePool: {keeps_scale: true}
  MaxPool: {keeps_scale: true}
  Pad: {keeps_scale: true}
  Reshape: {keeps_scale: true}
  Resize: {keeps_scale: true}
  Slice: {keeps_scale: true}
  SpaceToDepth: {keeps_scale: true}
  Split: {keeps_scale: true}
  Squeeze: {keeps_scale: true}
  Transpose: {keeps_scale: true}
  Unsqueeze: {keeps_scale: true}
