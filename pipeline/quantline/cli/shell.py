"""The application that the commands register with, and its own options."""

from typing import Annotated

import typer

import quantline
from quantline.tools._command import new_app

app = new_app(no_args_is_help=True)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"quantline {quantline.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Turn a float ONNX model into an accurate, fast int8 model.

    Exit status: 0 done; 2 bad input; 3 written, but broken or short of a limit; 1 a bug.
    """
