"""Quantizing on random data, to try a model's speed and size before any samples exist."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from quantline.api.conversion import convert_options
from quantline.config.compat.onnx2quant import shape_options
from quantline.errors import QuantlineError, did_you_mean
from quantline.graph.io import load_model, save_model
from quantline.progress import Progress
from quantline.report.console import terminal
from quantline.report.result import Result, finish
from quantline.signature import Shapes
from quantline.tools._command import (
    SHAPE_FLAGS,
    ExternalData,
    Files,
    parse_shapes,
    run_command,
    shape_option,
    two_paths,
)
from quantline.tools._converter import PathLike, require_apart

Subgraph = tuple[Sequence[str], Sequence[str]]  # its first nodes, and its last

_PER_TENSOR = {"weight_granularity": "tensor"}
PRESETS: dict[str, dict[str, str]] = {
    "XINT8": {"target": "ryzenai"},
    "A8W8": {"target": "bpu", **_PER_TENSOR},
    "A16W8": {"target": "bpu", "activation_dtype": "int16", **_PER_TENSOR},
    "S8S8_AAWS": {"target": "cpu", "activation_dtype": "int8", **_PER_TENSOR},
    "U8S8_AAWS": {"target": "cpu", **_PER_TENSOR},
    "U16S8_AAWS": {"target": "cpu", "activation_dtype": "uint16", **_PER_TENSOR},
    "U8U8_AAWA": {"target": "cpu", "weight_dtype": "uint8", **_PER_TENSOR},
}
_FLOAT_FORMATS = ("FP16", "BF16", "BFP16")


def random_quantize(
    input: PathLike,
    output: PathLike,
    config: str = "XINT8",
    *,
    exclude_nodes: Sequence[str] = (),
    exclude_subgraphs: Sequence[Subgraph] = (),
    save_as_external_data: bool = False,
    shapes: Shapes | None = None,
) -> Result:
    """Quantize in the scheme that `config` names. The verdict is `unverified`.

    The plan and the report go beside `output`. `shapes` fixes the written model's inputs.
    """
    options = _options(Path(input), Path(output), config, exclude_nodes, exclude_subgraphs, shapes)
    return _quantize(options, Path(output), save_as_external_data, Progress())


def _options(
    source: Path,
    output: Path,
    config: str,
    exclude_nodes: Sequence[str],
    exclude_subgraphs: Sequence[Subgraph],
    shapes: Shapes | None,
) -> dict[str, object]:
    preset = _preset(config)
    require_apart(source, output)
    options: dict[str, object] = {
        "onnx_model": source,
        "calibration_type": "skip",
        **PRESETS[preset],
    }
    sizes = [f"{name}:{'x'.join(map(str, shape))}" for name, shape in (shapes or {}).items()]
    options |= shape_options(source, None, (), sizes)
    if exclude_nodes:
        options["exclude"] = list(exclude_nodes)
    if exclude_subgraphs:
        parts = {
            f"excluded_{n}": {"inputs": list(starts), "outputs": list(ends), "qtype": "float32"}
            for n, (starts, ends) in enumerate(exclude_subgraphs, 1)
        }
        options["quant_config"] = {"subgraph_config": parts}
    return options


def _quantize(
    options: dict[str, object], output: Path, external: bool, progress: Progress
) -> Result:
    is_unsigned = options.get("weight_dtype") == "uint8"
    notes = ["U8U8_AAWA: the uint8 weights are symmetric, around 128."] * is_unsigned
    result = convert_options(options, output, progress, notes)
    if external:
        save_model(load_model(output), output, external=True)
    return result


def _preset(config: str) -> str:
    name = config.strip().upper()
    if name in _FLOAT_FORMATS:
        raise QuantlineError(
            f"--config {config} is a float format, which needs no calibration. "
            f"Use `quantline tools convert_fp32_to_{name.lower()}`."
        )
    if name not in PRESETS:
        raise QuantlineError(
            f"--config {config} has no counterpart in Quantline.{did_you_mean(name, PRESETS)} "
            f"Use one of {', '.join(PRESETS)}; or `quantline quantize -u`, with a target."
        )
    return name


def _split(text: str, separator: str) -> list[str]:
    return [name for part in text.split(separator) if (name := part.strip(" '\""))]


def _parse_subgraph(text: str) -> Subgraph:
    bracketed, plain = r"\[(.+?)\]\s*[,:]\s*\[(.+)\]", r"([^:]+):([^:]+)"
    match = re.fullmatch(bracketed, text) or re.fullmatch(plain, text)
    if not match or not (_split(match[1], ",") and _split(match[2], ",")):
        raise QuantlineError(
            f'--exclude_subgraphs {text}: write each as "[first, …], [last, …]", '
            "with the names of nodes, and a semicolon between two subgraphs."
        )
    return _split(match[1], ","), _split(match[2], ",")


def command(
    files: Files = None,
    input: Annotated[
        Path | None,
        typer.Option("--input", "--input_model", "--input_model_path", help="The float model."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            *("--output", "--output_model", "--quant_model", "--quantized_model_path"),
            help="The model to write.",
        ),
    ] = None,
    config: Annotated[str, typer.Option(help=f"One of {', '.join(PRESETS)}.")] = "XINT8",
    nodes: Annotated[
        str,
        typer.Option(
            "--exclude_nodes",
            metavar='"NAME;…"',
            help="Node names, globs or operator types to leave in float.",
        ),
    ] = "",
    subgraphs: Annotated[
        str,
        typer.Option(
            "--exclude_subgraphs",
            metavar='"[FIRST,…],[LAST,…];…"',
            help="Leave in float all from the first nodes to the last.",
        ),
    ] = "",
    save_as_external_data: ExternalData = False,
    shapes: Annotated[
        list[str] | None, shape_option(*SHAPE_FLAGS, help="Fix an input's shape.")
    ] = None,
) -> None:
    """Quantize on random data. The result shows speed and size, and says nothing of accuracy."""
    with terminal() as progress:
        source, written = two_paths(files, input, output)
        parts = [_parse_subgraph(text) for text in _split(subgraphs, ";")]
        options = _options(source, written, config, _split(nodes, ";"), parts, parse_shapes(shapes))
        result = _quantize(options, written, save_as_external_data, progress)
    finish(progress.console, result)


if __name__ == "__main__":
    run_command(command)
