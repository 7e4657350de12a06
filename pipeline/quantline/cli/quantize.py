"""The commands that need no config. Their flags are those of onnx2quant."""

import os
from pathlib import Path
from typing import Annotated

import typer

from quantline.cli.shell import app
from quantline.report.console import terminal
from quantline.tools._command import SHAPE_FLAGS, axis_option, shape_option

_Keys = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any key of the config. Repeatable."),
]
_NO_EFFECT = {
    "--allow-opset-10-and-lower": "old opsets are always raised",
    "--replace-div-with-mul": "a Div by a constant is folded into the layer beside it",
    "--replace-constant-with-static-tensor": "Constant nodes always become initializers",
    "--generate-artifacts-after-failed-shape-inference": "unknown shapes stop nothing",
}


def _accepted(flag: str, *short: str) -> typer.models.OptionInfo:
    """Declare a flag of onnx2quant that is accepted and has no effect."""
    names, text = f"{flag}/--no-{flag[2:]}", f"No effect: {_NO_EFFECT[flag]}."
    option: typer.models.OptionInfo = typer.Option(names, *short, help=text, show_default=False)
    return option


def _output_path(given: str | None, default: Path) -> Path:
    """Add the default's name if `given` is a folder. It is text: a Path drops the final slash."""
    if not given:
        return default
    is_folder = given.endswith(("/", os.sep)) or os.path.isdir(given)  # noqa: PTH112 (never raises)
    return Path(given, default.name) if is_folder else Path(given)


@app.command(
    "onnx2quant", help="As quantize, with that tool's defaults: tflite, per-tensor weights."
)
@app.command()
def quantize(
    context: typer.Context,
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="The float ONNX model.")],
    data: Annotated[
        list[str] | None,
        typer.Option(
            "-c",
            "--calibration-dataset-mapping",
            metavar='"INPUT;DIR"',
            help="An input's name and its folder or zip of samples, once for each input; "
            "or one folder or zip that holds all inputs.",
        ),
    ] = None,
    use_random: Annotated[
        bool,
        typer.Option(
            "-u",
            "--use-random-calibration-dataset",
            help="Calibrate on random data, in place of -c.",
        ),
    ] = False,
    output: Annotated[
        str | None,
        typer.Option(
            "-o",
            "--output",
            metavar="PATH",
            help="A file, or a folder for <model>_quant.onnx. [default: this folder]",
        ),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            help="A built-in target, or a target's file. [default: cpu; onnx2quant: tflite]"
        ),
    ] = None,
    effort: Annotated[str | None, typer.Option(help="fast, default or max.")] = None,
    per_channel: Annotated[
        bool | None,
        typer.Option(
            "--per-channel/--no-per-channel",
            help="Weight scales. [default: the target's; onnx2quant: off]",
        ),
    ] = None,
    dimensions: Annotated[
        list[str] | None, axis_option("-s", "--symbolic-dimension-into-static")
    ] = None,
    shapes: Annotated[list[str] | None, shape_option(*SHAPE_FLAGS)] = None,
    keys: _Keys = None,
    old_opsets: Annotated[bool | None, _accepted("--allow-opset-10-and-lower", "-l")] = None,
    divisions: Annotated[bool | None, _accepted("--replace-div-with-mul")] = None,
    constants: Annotated[bool | None, _accepted("--replace-constant-with-static-tensor")] = None,
    artifacts: Annotated[
        bool | None, _accepted("--generate-artifacts-after-failed-shape-inference")
    ] = None,
) -> None:
    """Quantize MODEL without a config. The plan and the report go beside the output."""
    if context.info_name == "onnx2quant":
        target, per_channel = target or "tflite", bool(per_channel)
    given = zip(_NO_EFFECT.items(), (old_opsets, divisions, constants, artifacts), strict=True)
    notes = [f"{flag}: no effect, as {why}." for (flag, why), value in given if value is not None]
    with terminal() as progress:
        from quantline.api.conversion import convert_options
        from quantline.config.compat.onnx2quant import data_options, shape_options
        from quantline.report.result import finish

        options: dict[str, object] = {"onnx_model": model, "target": target, "effort": effort}
        options |= data_options(data or (), use_random)
        options |= shape_options(model, options.get("input_name"), dimensions or (), shapes or ())
        if per_channel is not None:
            options["weight_granularity"] = "channel" if per_channel else "tensor"
        written = _output_path(output, Path(f"{model.stem}_quant.onnx"))
        result = convert_options(options, written, progress, notes, keys or ())
    finish(progress.console, result)


@app.command()
def verify(
    float_model: Annotated[Path, typer.Argument(metavar="FLOAT", help="The float ONNX model.")],
    quantized: Annotated[
        Path, typer.Argument(metavar="QUANT", help="What any tool made of it: .onnx or .tflite.")
    ],
    data: Annotated[
        list[str],
        typer.Option(
            "-c",
            metavar='"INPUT;DIR"',
            help="An input's name and its samples, once for each input.",
        ),
    ],
    prefix: Annotated[
        str | None,
        typer.Option(
            "-o",
            "--output",
            metavar="PREFIX",
            help="Writes PREFIX_report.json and .html; into PREFIX, if that is a folder. "
            "[default: beside QUANT]",
        ),
    ] = None,
    target: Annotated[str, typer.Option(help="The target whose rules are checked.")] = "cpu",
    min_sqnr_db: Annotated[float | None, typer.Option(help="Exit 3 below it.")] = None,
    keys: _Keys = None,
) -> None:
    """Write the report for a model from any quantizer."""
    with terminal() as progress:
        from quantline.api.conversion import verify_model
        from quantline.config.compat.onnx2quant import data_options
        from quantline.report.result import finish

        options: dict[str, object] = {
            "onnx_model": float_model,
            "target": target,
            "min_sqnr_db": min_sqnr_db,
        }
        start = _output_path(prefix, quantized.parent / f"{quantized.stem}_verify")
        options |= data_options(data, False)
        result = verify_model(options, quantized, start, progress, keys or ())
    finish(progress.console, result)
