"""Quantline turns a float ONNX model into a quantized one from a single YAML file."""

from importlib import import_module
from typing import TYPE_CHECKING

from quantline.errors import QuantlineError

if TYPE_CHECKING:
    from quantline.api.conversion import Result, convert

__all__ = ["QuantlineError", "Result", "convert"]


def __getattr__(name: str) -> object:
    """Import on first use, so that `import quantline` does not load ONNX."""
    if name == "__version__":
        return import_module("importlib.metadata").version("quantline")
    if name in __all__:
        return getattr(import_module("quantline.api.conversion"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
