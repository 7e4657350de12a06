"""Convert a float16 model to float32."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

import onnx_ir as ir
import typer

from quantline.errors import QuantlineError, did_you_mean
from quantline.graph.editing import name_of
from quantline.graph.retype import retype
from quantline.graph.selection import nodes_between
from quantline.signature import Shapes
from quantline.tools._command import command_for, run_command
from quantline.tools._converter import Change, Converted, PathLike, convert_file
from quantline.tools._float_formats import require_format, retyped_lines


def convert_fp16_to_fp32(
    input: PathLike,
    output: PathLike,
    subgraphs_to_include: Sequence[str] = (),
    *,
    save_as_external_data: bool = False,
    shapes: Shapes | None = None,
) -> Converted:
    """Widen the model to float32, or only `subgraphs_to_include`, each `starts:ends`."""
    change = partial(_widen, parts=subgraphs_to_include)
    return convert_file(input, output, change, save_as_external_data, shapes)


def _widen(model: ir.Model, parts: Sequence[str]) -> Change:
    require_format(model, "fp16", "fp32")
    included = {
        name for text in parts for part in text.split(";") for name in _between(model, part)
    }
    keep = {node for node in model.graph if node.name not in included} if parts else set()
    done = retype(model, ir.DataType.FLOAT16, ir.DataType.FLOAT, keep, keep_interface=bool(parts))
    reasons = dict.fromkeys(keep, "they are outside the given subgraphs")
    return Change(model, retyped_lines(done, "float32", "float16", reasons))


def _between(model: ir.Model, part: str) -> list[str]:
    known = set(map(name_of, model.graph))
    cuts = [(part[:at], part[at + 1 :]) for at, letter in enumerate(part) if letter == ":"]
    sides = [[[name.strip(" []") for name in side.split(",")] for side in cut] for cut in cuts]
    for starts, ends in sides:  # a node's name may hold colons too
        if {*starts, *ends} <= known and (found := nodes_between(model, starts, ends)):
            return found
    unknown = [name for side in (sides[0] if sides else ()) for name in side if name not in known]
    cause = "it holds no path."
    if unknown:
        cause = f"there is no node {unknown[0]!r}.{did_you_mean(unknown[0], known)}"
    raise QuantlineError(f"The subgraph {part!r}: {cause} Write it as first_node:last_node.")


command = command_for(
    convert_fp16_to_fp32,
    __doc__,
    subgraphs_to_include=Annotated[
        list[str] | None,
        typer.Option(
            "--subgraphs_to_include",
            metavar="STARTS:ENDS",
            help="Only the nodes from these to those; names separated by commas. Repeatable.",
        ),
    ],
)

if __name__ == "__main__":
    run_command(command)
