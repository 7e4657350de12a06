"""What the commands share: the application and the closing summary."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

import quantline
from quantline.files import shown
from quantline.report.console import NOT_GOOD_ENOUGH, print_labelled

if TYPE_CHECKING:
    from quantline.api.conversion import Result


app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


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


def finish(console: Console, result: "Result") -> None:
    from quantline.report.terminal import print_summary, print_verdict

    if result.report:
        print_summary(console, result.report)
    print_labelled(console, "Warning", "yellow", result.warnings)
    if result.model_path:
        print_labelled(console, "Model", "default", [shown(result.model_path)])
    if result.report:
        print_verdict(console, result.report)
    if not result.ok:
        raise typer.Exit(NOT_GOOD_ENOUGH)
