"""Writing the fused operators of onnxruntime's optimizers as standard ones."""
