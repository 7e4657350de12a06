"""Bringing a model down to an older opset."""
