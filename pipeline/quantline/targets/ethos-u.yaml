like: tflite
name: ethos-u
description: Arm's Ethos-U55, U65 and U85 NPUs, through vela
note: Cycles and memory are vela's estimates. Nothing here was run on an NPU.
backend: vela
integer_only: true
