like: cpu
name: arm
description: onnxruntime on a 64-bit Arm CPU
runs_here: false
host: arm
