like: cpu
name: openvino
description: OpenVINO on a CPU
backend: openvino
runs_here: false
accepts: [any_bias, any_weights]

# With 16-bit activations, OpenVINO gives wrong results without a word.
activations: {dtype: uint8, symmetric: false, others: [int8]}
weights: {granularity: channel, others: [int4], limit_pairs: if_host_saturates, bias: float32}

layers:
  Conv: {float_output: unless_needed}
  ConvTranspose: {float_output: unless_needed}
  Gemm: {float_output: true}
  MatMul: {float_output: true}
  Gather: {integer_kernel: false}
  LSTM: {integer_kernel: false}
  GRU: {integer_kernel: false}
  RNN: {integer_kernel: false}
