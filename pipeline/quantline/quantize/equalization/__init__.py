"""Cross-layer equalization and SmoothQuant: moving range between channels and weights."""
