"""Gives the rest of Quantline a `Runtime`, so that no other package names one."""

from collections.abc import Sequence
from pathlib import Path

from quantline.runtime.onnxruntime import OnnxRuntime
from quantline.runtime.protocol import Runtime


def get_runtime(operator_libraries: Sequence[Path] = (), cuda: bool = False) -> Runtime:
    """Return the runtime that models are measured in. It knows the libraries' custom operators."""
    return OnnxRuntime(operator_libraries, cuda)
