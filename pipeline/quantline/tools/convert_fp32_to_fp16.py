"""Convert a float32 model to float16, but for what would overflow."""

from functools import partial
from pathlib import Path
from typing import Annotated

import onnx_ir as ir
import typer

from quantline.export.float_formats import batch_transposes
from quantline.graph.operands import FLOAT, size_arithmetic
from quantline.graph.retype import retype
from quantline.quantize.fp16_overflow import at_risk
from quantline.signature import Shapes
from quantline.tools._command import command_for, run_command
from quantline.tools._converter import Change, Converted, PathLike, convert_file, random_peaks
from quantline.tools._float_formats import FLOAT16, require_format, retyped_lines


def convert_fp32_to_fp16(
    input: PathLike,
    output: PathLike,
    convert_io: bool = False,
    *,
    save_as_external_data: bool = False,
    shapes: Shapes | None = None,
) -> Converted:
    """Narrow the model to fp16. Its inputs and outputs stay float32, unless `convert_io`."""
    change = partial(_narrow, source=Path(input), shapes=shapes or {}, convert_io=convert_io)
    return convert_file(input, output, change, save_as_external_data, shapes)


def _narrow(model: ir.Model, source: Path, shapes: Shapes, convert_io: bool) -> Change:
    peaks = random_peaks(source, shapes)
    require_format(model, "fp32", "fp16")
    risky = at_risk(model, peaks)
    keep = {*risky, *size_arithmetic(model), *batch_transposes(model)}
    done = retype(model, FLOAT, FLOAT16, keep, keep_interface=not convert_io)
    note = (
        "Overflow was judged from the graph and one random input, and onnxruntime's CPU kernels "
        "compute mostly in float32. To judge it on real data, convert with `precision: fp16`."
    )
    return Change(model, retyped_lines(done, "float16", "float32", risky), [note])


command = command_for(
    convert_fp32_to_fp16,
    __doc__,
    convert_io=Annotated[
        bool, typer.Option("--convert_io", help="Make the inputs and outputs float16 too.")
    ],
)

if __name__ == "__main__":
    run_command(command)
