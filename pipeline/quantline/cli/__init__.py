"""The `quantline` command. Each command imports what it needs, so that `--help` is quick."""

import sys

from quantline.cli import compile, configs, quantize
from quantline.cli.shell import app

__all__ = ["app", "compile", "configs", "main", "quantize"]


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a terminal that lacks × must not end the run
            stream.reconfigure(errors="replace")
    app(prog_name="quantline")
