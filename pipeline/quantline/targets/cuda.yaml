like: tensorrt
name: cuda
description: An NVIDIA GPU, through TVM or onnxruntime's CUDA provider
backend: tvm
lacks: []
accepts: [per_axis_activations, any_bias, any_weights]

# By default the same form as for tensorrt, so that one model serves all three back ends.
activations: {dtype: int8, symmetric: true, others: [uint8], may_be_asymmetric: true}
weights: {granularity: channel, others: [uint8], limit_pairs: if_host_saturates, bias: float32}
