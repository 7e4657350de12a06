"""The commands that take or write a config, and `schema` and `targets`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from quantline.cli.shell import app
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.report.console import print_labelled, terminal

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Override a key. Repeatable."),
]
Force = Annotated[bool, typer.Option("--force", help="Redo the stages that are cached.")]


@app.command()
def convert(
    config: ConfigFile,
    overrides: Overrides = None,
    until: Annotated[
        str,
        typer.Option(
            metavar="STAGE",
            help="check, preprocess, prepare, calibrate, quantize, verify, compile or report.",
        ),
    ] = "report",
    force: Force = False,
) -> None:
    """Quantize and verify the model that CONFIG describes."""
    with terminal() as progress:
        from quantline.api.conversion import convert_config
        from quantline.report.result import finish

        result = convert_config(config, overrides or (), until, force, progress)
    finish(progress.console, result)


@app.command()
def check(
    config: Annotated[Path, typer.Argument(metavar="CONFIG|MODEL", help="A YAML or an ONNX file.")],
    overrides: Overrides = None,
    config_only: Annotated[
        bool, typer.Option("--config-only", help="Open no file but the YAML.")
    ] = False,
    target: Annotated[
        str | None, typer.Option(help="A built-in target, or a target's file.")
    ] = None,
) -> None:
    """Validate CONFIG, its model and its samples, or check MODEL against a target.

    For a float MODEL, say what would be quantized. For a quantized one, list the rules it breaks.
    """
    if config.suffix.lower() == ".onnx":
        _check_model(config, target or "cpu", has_config_options=bool(overrides or config_only))
        return
    if target:
        name_or_path = Path(target).absolute() if "." in target else target
        overrides = [*(overrides or ()), f"target={name_or_path}"]
    with terminal() as progress:
        if config_only:
            from quantline.config.load import load_config

            _, warnings = load_config(config, overrides or ())
        else:
            from quantline.api.conversion import check_config

            warnings = check_config(config, overrides or (), progress)
    print_labelled(progress.console, "Warning", "yellow", warnings)
    print_labelled(progress.console, "Valid", "green", [shown(config)])


def _check_model(model: Path, target: str, has_config_options: bool) -> None:
    with terminal() as progress:
        from quantline.api.preview import check_model, preview_placement
        from quantline.report.terminal import print_placement

        if has_config_options:
            raise QuantlineError("--set and --config-only are for a config. Remove them.")
        is_quantized, broken = check_model(model, target)
        if broken:
            remedy = f"Quantize the float model with --target {target} to mend these."
            raise QuantlineError("\n".join([*broken, remedy]))
        if not is_quantized:
            nodes, lacked = preview_placement(model, target)
            print_placement(progress.console, nodes)
            print_labelled(progress.console, "Warning", "yellow", lacked)
        else:
            message = f"{shown(model)} follows the rules of {target}"
            print_labelled(progress.console, "Valid", "green", [message])


@app.command()
def preprocess(config: ConfigFile, overrides: Overrides = None, force: Force = False) -> None:
    """Write the binary calibration samples from the images in src_dir."""
    with terminal() as progress:
        from quantline.api.conversion import write_samples

        warnings = write_samples(config, overrides or (), force, progress)
    print_labelled(progress.console, "Warning", "yellow", warnings)


@app.command()
def init(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="The float ONNX model.")],
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="A folder or zip of tensors, images or sound files, or a file of sentences.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="CONFIG", help="[default: <model>.yaml, in this folder]"
        ),
    ] = None,
) -> None:
    """Write a commented config from the inputs of MODEL."""
    with terminal() as progress:
        from quantline.api.preview import write_starter_config

        output = output or Path(f"{model.stem}.yaml")
        steps = write_starter_config(model, data, output)
    print_labelled(progress.console, "Config", "default", [shown(output)])
    print_labelled(progress.console, "Next", "default", steps)


@app.command()
def schema() -> None:
    """Print the config's JSON Schema, for completion in editors."""
    from quantline.config.json_schema import config_schema

    print(json.dumps(config_schema(), indent=1))


@app.command()
def targets() -> None:
    """List the built-in targets."""
    with terminal() as progress:
        from quantline.report.terminal import print_targets
        from quantline.targets.schema import built_in_targets, load_target

        print_targets(progress.console, list(map(load_target, built_in_targets())))
