"""The `quantline` command. Each command imports what it needs, so that `--help` is quick."""

from importlib import import_module

from quantline.cli.shell import app
from quantline.memory import reuse_freed_memory
from quantline.report.console import tolerate_any_encoding

__all__ = ["app", "main"]

# Each registers its commands, and `--help` lists them in this order.
for _module in ("configs", "quantize", "evaluation", "compile", "inspect", "compare", "tools"):
    import_module(f"{__name__}.{_module}")


def main() -> None:
    tolerate_any_encoding()
    reuse_freed_memory()
    app(prog_name="quantline")
