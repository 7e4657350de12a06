"""Quantline turns a float ONNX model into a quantized one from a single YAML file."""

from importlib import import_module
from typing import TYPE_CHECKING

from quantline.errors import QuantlineError

if TYPE_CHECKING:
    from quantline.api.compiling import load
    from quantline.api.conversion import convert
    from quantline.api.inspection import io_quantization
    from quantline.api.model import Model, from_onnx
    from quantline.report.result import Result

__all__ = ["Model", "QuantlineError", "Result", "convert", "from_onnx", "io_quantization", "load"]
_MODULES = {
    "Model": "api.model",
    "Result": "report.result",
    "convert": "api.conversion",
    "from_onnx": "api.model",
    "io_quantization": "api.inspection",
    "load": "api.compiling",
}


def __getattr__(name: str) -> object:
    """Import on first use, so that `import quantline` does not load ONNX."""
    if name == "__version__":
        return import_module("importlib.metadata").version("quantline")
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
