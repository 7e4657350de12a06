"""Loading, saving, reading and cleaning up ONNX graphs."""
