"""What the converters' command lines share, some of it with `cli`. It imports nothing heavy."""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.report.console import (
    fail,
    print_labelled,
    terminal,
    tolerate_any_encoding,
)

if TYPE_CHECKING:
    from quantline.signature import Shapes
    from quantline.tools._converter import Converted

# Options that several commands take, each under its own flags.
axis_option = partial(typer.Option, metavar="AXIS:SIZE", help="Fix a named axis. Repeatable.")
shape_option = partial(
    typer.Option, metavar='"INPUT:(1,3,…)"', help="Fix an input's shape. Repeatable."
)
SHAPE_FLAGS = ("-m", "--set-input-shape")
# Quark documents flags and reads positions, so both are taken.
Files = Annotated[
    list[Path] | None, typer.Argument(metavar="[INPUT OUTPUT]", help="In place of the two options.")
]
Input = Annotated[Path | None, typer.Option("--input", "--input_model", help="The ONNX model.")]
Output = Annotated[
    Path | None, typer.Option("--output", "--output_model", help="The model to write.")
]
ExternalData = Annotated[
    bool, typer.Option("--save_as_external_data", help="Put the weights in <output>.data.")
]
Bfloat16Format = Annotated[
    str, typer.Option("--format", help="with_cast, vitisqdq, customqdq, simulate_bf16 or bf16.")
]
InputShapes = Annotated[
    list[str] | None,
    shape_option(*SHAPE_FLAGS, help="The shape of the random input that compares the outputs."),
]


def two_paths(
    files: Sequence[Path] | None, first: Path | None, second: Path | None
) -> tuple[Path, Path]:
    """Return two paths, taking by position those that their options leave open."""
    rest = list(files or ())
    paths = [path or (rest.pop(0) if rest else None) for path in (first, second)]
    if rest or paths[0] is None or paths[1] is None:
        raise QuantlineError("Give two paths, by position or by their options. See --help.")
    return paths[0], paths[1]


def parse_shapes(flags: Sequence[str] | None) -> "Shapes":
    from quantline.config.compat.onnx2quant import parse_shape_flag

    return dict(map(parse_shape_flag, flags or ()))


def command_for(
    convert: Callable[..., "Converted"], summary: str, **options: Any
) -> Callable[..., None]:
    """Make a converter's command line. `options` are the annotations of its own parameters."""

    def command(
        files: list[Path] | None, input: Path | None, output: Path | None, **given: Any
    ) -> None:
        with terminal() as progress:
            given["shapes"] = parse_shapes(given["shapes"])
            named = {name: value for name, value in given.items() if value is not None}
            result = convert(*two_paths(files, input, output), **named)
        _print_result(progress.console, result)

    options |= {"save_as_external_data": ExternalData, "shapes": InputShapes}
    declared = signature(convert).parameters
    defaults = {name: declared[name].default for name in options if declared[name].default != ()}
    command.__doc__ = summary
    command.__annotations__ = {"files": Files, "input": Input, "output": Output} | options
    parameters = [
        Parameter(name, Parameter.KEYWORD_ONLY, annotation=kind, default=defaults.get(name))
        for name, kind in command.__annotations__.items()
    ]
    command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return command


def _print_result(console: Console, result: "Converted") -> None:
    """Print what a converter did. Exit 3 if the outputs are far off."""
    from quantline.metrics.signal import verdict_for

    moved = [
        f"{d.output} on a random input: cosine {d.cosine:.6f}, {d.sqnr_db:.1f} dB"
        + ", not finite" * (not d.finite)
        for d in result.drift
    ]
    print_labelled(console, "Changed", "default", result.changes)
    print_labelled(console, "Output", "default", moved)
    print_labelled(console, "Warning", "yellow", result.notes)
    print_labelled(console, "Model", "default", [shown(result.path)])
    if any(verdict_for(drift.sqnr_db) == "broken" for drift in result.drift):
        far = "The outputs are far from the input model's. Check on real data before you use it."
        fail(console, "Failed", [far])


def new_app(no_args_is_help: bool = False) -> typer.Typer:
    return typer.Typer(
        no_args_is_help=no_args_is_help,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def run_command(
    command: Callable[..., None], arguments: Sequence[str] | None = None, name: str | None = None
) -> None:
    tolerate_any_encoding()
    app = new_app()
    app.command()(command)
    app(args=arguments, prog_name=name)
