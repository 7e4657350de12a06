"""Writes a float or QDQ model as a .tflite file."""
