"""From an ONNX graph to fused kernels, with integer layers and channels last.

It is the same for every device. The packages `cpu` and `cuda` write the kernels' loops.
"""
