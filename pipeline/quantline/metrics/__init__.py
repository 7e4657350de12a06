"""Measures of how far a quantized model is from the float one, and the `Evaluator`."""
