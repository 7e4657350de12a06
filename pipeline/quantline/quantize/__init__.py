"""The plan, and turning it into a quantized model."""
