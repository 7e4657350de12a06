"""Calibration samples: finding, reading, checking, splitting and writing them."""
