like: cpu
name: cpu-avx2
description: onnxruntime on any x86 CPU; its weights cannot saturate without VNNI
runs_here: false
host: x86_without_vnni

weights: {granularity: channel, others: [uint8, int4, int16], limit_pairs: always}
