"""The `quantline` command. Each command imports what it needs, so that `--help` is quick."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

import quantline
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.report.console import ConsoleProgress, print_labelled

if TYPE_CHECKING:
    from quantline.api import Result

BAD_INPUT, NOT_GOOD_ENOUGH = 2, 3

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Override a key. Repeatable."),
]
Force = Annotated[bool, typer.Option("--force", help="Redo the stages that are cached.")]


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


@app.command()
def convert(
    config: ConfigFile,
    overrides: Overrides = None,
    until: Annotated[
        str,
        typer.Option(
            metavar="STAGE",
            help="Stop after check, preprocess, prepare, calibrate, quantize, verify or report.",
        ),
    ] = "report",
    force: Force = False,
) -> None:
    """Quantize and verify the model that CONFIG describes."""
    with _terminal() as progress:
        from quantline.api import convert_config

        result = convert_config(config, overrides or (), until, force, progress)
    _finish(progress.console, result)


@app.command()
def check(
    config: ConfigFile,
    overrides: Overrides = None,
    config_only: Annotated[
        bool, typer.Option("--config-only", help="Open no file but the YAML.")
    ] = False,
) -> None:
    """Validate CONFIG, its model and its samples, without converting."""
    with _terminal() as progress:
        if config_only:
            from quantline.config.load import load_config

            _, warnings = load_config(config, overrides or ())
        else:
            from quantline.api import check_config

            warnings = check_config(config, overrides or (), progress)
    print_labelled(progress.console, "Warning", "yellow", warnings)
    print_labelled(progress.console, "Valid", "green", [shown(config)])


@app.command()
def preprocess(config: ConfigFile, overrides: Overrides = None, force: Force = False) -> None:
    """Write the binary calibration samples from the images in src_dir."""
    with _terminal() as progress:
        from quantline.api import write_samples

        warnings = write_samples(config, overrides or (), force, progress)
    print_labelled(progress.console, "Warning", "yellow", warnings)


@app.command()
def quantize(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="The float ONNX model.")],
    data: Annotated[
        list[str],
        typer.Option(
            "-c",
            "--calibration-dataset-mapping",
            metavar='"INPUT;DIR"',
            help="An input's name and its folder of .npy or raw samples. Once for each input.",
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", help="[default: <model>_quant.onnx, in this folder]"),
    ] = None,
    target: Annotated[str, typer.Option(help="A built-in target, or a target's file.")] = "cpu",
    effort: Annotated[str, typer.Option(help="fast, default or max.")] = "default",
) -> None:
    """Quantize MODEL without a config. The plan and the report go beside the output."""
    with _terminal() as progress:
        from quantline.api import convert_options

        options = {"onnx_model": model, "target": target, "effort": effort, **_data_options(data)}
        result = convert_options(options, output or Path(f"{model.stem}_quant.onnx"), progress)
    _finish(progress.console, result)


def _data_options(mappings: list[str]) -> dict[str, object]:
    pairs = [mapping.partition(";") for mapping in mappings]
    for mapping, (name, _, folder) in zip(mappings, pairs, strict=True):
        if not name.strip() or not folder.strip():
            raise QuantlineError(
                f'-c {mapping}: write it as "input;DIR", with the quotes, which keep the shell '
                "from ending the command at the semicolon."
            )
    return {
        "input_name": [name.strip() for name, _, _ in pairs],
        "cal_data_dir": [Path(folder.strip()) for _, _, folder in pairs],
    }


@contextmanager
def _terminal() -> Iterator[ConsoleProgress]:
    progress = ConsoleProgress(Console(highlight=False))
    try:
        yield progress
    except QuantlineError as error:
        progress.close()
        print_labelled(Console(stderr=True), "Error", "red", str(error).splitlines())
        raise typer.Exit(BAD_INPUT) from None
    finally:
        progress.close()


def _finish(console: Console, result: "Result") -> None:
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


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a terminal that lacks × must not end the run
            stream.reconfigure(errors="replace")
    app(prog_name="quantline")
