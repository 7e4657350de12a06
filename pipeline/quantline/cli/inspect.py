"""`inspect`: a model's operators, and the scales of its inputs and outputs."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from quantline.cli.shell import app
from quantline.errors import QuantlineError
from quantline.files import is_tflite, shown
from quantline.report.console import literal, print_labelled, terminal

if TYPE_CHECKING:
    from quantline.io_quant import Grid, Tensor

_LISTED = 4


@app.command()
def inspect(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="Any .onnx or .tflite file.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    stamp: Annotated[
        bool, typer.Option("--stamp", help="Store the scales in the model's metadata.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="With --stamp. [default: MODEL itself]")
    ] = None,
) -> None:
    """Show the operators of MODEL, and the scale and zero point of each input and output."""
    with terminal() as progress:
        from quantline.api.inspection import inspect_model
        from quantline.io_quant import stamp_text

        if output and not stamp:
            raise QuantlineError("-o names the stamped copy. Add --stamp, or remove -o.")
        if stamp and is_tflite(model):
            raise QuantlineError("A .tflite file holds its scales already. Remove --stamp.")
        found = inspect_model(model)
        if stamp:
            from quantline.export.stamp import write_stamped

            write_stamped(model, output or model, found.interface)
    inputs, outputs, console = found.interface.inputs, found.interface.outputs, progress.console
    if as_json:
        sides = {"inputs": [*map(_entry, inputs)], "outputs": [*map(_entry, outputs)]}
        print(json.dumps({"operators": found.operators, **sides}, indent=1))
        return
    counts = ", ".join(f"{count} {op_type}" for op_type, count in found.operators.items())
    print_labelled(console, "Operators", "default", [counts or "none"])
    for label, tensors in (("Input", inputs), ("Output", outputs)):
        for tensor in tensors:
            print_labelled(console, label, "default", [_heading(tensor)])
            for line in _details(tensor):
                console.print(literal(f"  {line}"), soft_wrap=True)
    if stamp:
        print_labelled(console, "Stamped", "green", [shown(output or model)])
    elif found.stamp not in (None, stamp_text(found.interface)):
        message = "The scales in the metadata are not those of this graph. Renew them with --stamp."
        print_labelled(console, "Warning", "yellow", [message])


def _entry(tensor: "Tensor") -> dict[str, object]:
    fields = ("name", "dtype", "shape", "scale", "zero_point", "axis")
    entry = {name: getattr(tensor, name) for name in fields}
    if len(tensor.grids) > 1:
        entry["grids"] = [*map(asdict, tensor.grids)]
    elif tensor.grids and tensor.grids[0].block_size:
        entry["block_size"] = tensor.grids[0].block_size
    return entry


def _heading(tensor: "Tensor") -> str:
    sizes = ", ".join("?" if size is None else str(size) for size in tensor.shape or ())
    return f"{tensor.name}  {tensor.dtype}" + f" [{sizes}]" * (tensor.shape is not None)


def _details(tensor: "Tensor") -> list[str]:
    lines = [
        _grid_text(grid) + f" ({grid.dtype}, inside the model)" * (grid.dtype != tensor.dtype)
        for grid in tensor.grids
    ]
    if len(lines) > 1:
        return ["ambiguous, as the model's branches disagree:", *lines]
    return lines or ["no fixed scale"]


def _grid_text(grid: "Grid") -> str:
    scale = "no scale" if grid.scale is None else f"scale {_numbers(grid.scale)}"
    text = f"{scale}, zero point {_numbers(grid.zero_point)}"
    if isinstance(grid.zero_point, list):
        text += ", on a rearranged axis" if grid.axis is None else f", on axis {grid.axis}"
    return text + f", in blocks of {grid.block_size}" * bool(grid.block_size)


def _numbers(values: object) -> str:
    if not isinstance(values, list):
        return f"{values:.9g}"  # nine digits identify a float32
    rest = f", … {len(values)} in all" * (len(values) > _LISTED)
    return f"[{', '.join(map(_numbers, values[:_LISTED]))}{rest}]"
