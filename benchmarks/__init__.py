"""Quantline beside other quantizers on real models. Run `python -m benchmarks --help`."""

import os

# Set before any library loads, and inherited by every conversion: nothing reports home.
os.environ.update(NNCF_CI="1", HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")
