"""The `quantline` command. Each command imports what it needs, so that `--help` is quick."""

import sys
from importlib import import_module

from quantline.cli.shell import app
from quantline.memory import importing_for_good, reuse_freed_memory
from quantline.report.console import tolerate_any_encoding
from quantline.tools._telemetry import turn_telemetry_off

__all__ = ["app", "main"]
_CONVERTING = {"convert", "quantize", "onnx2quant", "explore", "verify"}

# Each registers its commands, and `--help` lists them in this order.
for _module in ("configs", "quantize", "evaluation", "compile", "inspect", "compare", "tools"):
    import_module(f"{__name__}.{_module}")


def main() -> None:
    turn_telemetry_off()
    tolerate_any_encoding()
    reuse_freed_memory()
    if _CONVERTING.intersection(sys.argv[1:2]) and "--help" not in sys.argv:
        with importing_for_good():
            import_module("quantline.api.conversion")
    app(prog_name="quantline")
