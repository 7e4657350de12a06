"""Rewrites that keep a graph's results and make it better to quantize."""
