"""`tools`: the converters, each of which has a command line of its own."""

from importlib import import_module
from typing import Annotated

import typer

from quantline.cli.shell import app
from quantline.errors import QuantlineError, did_you_mean
from quantline.report.console import terminal
from quantline.tools import NAMES
from quantline.tools._command import run_command


@app.command(
    # All that follows the name is the converter's to parse.
    context_settings={
        "allow_extra_args": True,
        "ignore_unknown_options": True,
        "allow_interspersed_args": False,
    }
)
def tools(
    context: typer.Context,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME …]", help="Without one, list them.")
    ] = None,
) -> None:
    """Run a converter: number formats, layout, requantizing, repair."""
    if name is None:
        print("\n".join(f"{tool:<30}{job}" for tool, job in NAMES.items()))
        return
    with terminal():
        if name not in NAMES:
            hint = did_you_mean(name, NAMES)
            raise QuantlineError(f"There is no tool {name!r}.{hint} `quantline tools` lists them.")
    command = import_module(f"quantline.tools.{name}").command
    run_command(command, context.args, f"quantline tools {name}")
