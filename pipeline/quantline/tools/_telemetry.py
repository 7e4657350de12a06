"""The command line's choice about onnxruntime's usage reports. A program makes its own."""

import os


def turn_telemetry_off() -> None:
    """Call this before onnxruntime is imported. A value that the user has set stays."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
