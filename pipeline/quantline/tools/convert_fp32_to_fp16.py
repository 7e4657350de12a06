"""Convert a float32 model to float16, but for what would overflow."""

from pathlib import Path
from typing import Annotated

import onnx_ir as ir
import typer

from quantline.graph.operands import size_arithmetic
from quantline.graph.retype import retype
from quantline.quantize.fp16_overflow import at_risk
from quantline.tools import _float_formats as formats
from quantline.tools._command import command_for, run_command
from quantline.tools._converter import (
    Change,
    Converted,
    PathLike,
    Shapes,
    convert_file,
    peaks_on_random_input,
)


def convert_fp32_to_fp16(
    input: PathLike,
    output: PathLike,
    convert_io: bool = False,
    *,
    save_as_external_data: bool = False,
    shapes: Shapes | None = None,
) -> Converted:
    """The inputs and outputs stay float32, unless `convert_io` is set."""
    return convert_file(
        input,
        output,
        lambda model: _narrow(model, peaks_on_random_input(Path(input), shapes or {}), convert_io),
        save_as_external_data=save_as_external_data,
        shapes=shapes,
    )


def _narrow(model: ir.Model, peaks: dict[str, float], convert_io: bool) -> Change:
    formats.require_kind(model, ir.DataType.FLOAT, "fp16")
    risky = at_risk(model, peaks)
    keep = {*risky, *size_arithmetic(model)}
    done = retype(
        model, ir.DataType.FLOAT, ir.DataType.FLOAT16, keep, keep_interface=not convert_io
    )
    note = (
        "Overflow was judged from the graph and one random input, and onnxruntime's CPU kernels "
        "compute mostly in float32. To judge it on real data, convert with `precision: fp16`."
    )
    return Change(model, formats.retyped_lines(done, "float16", "float32", risky), [note])


command = command_for(
    convert_fp32_to_fp16,
    __doc__,
    convert_io=Annotated[
        bool, typer.Option("--convert_io", help="Make the inputs and outputs float16 too.")
    ],
)

if __name__ == "__main__":
    run_command(command)
