"""Rewrites of the float model before calibration: clean-up, the input adapter and QAT import."""
