"""`compile`: a model to a deployable folder."""

from pathlib import Path
from typing import Annotated

import typer

from quantline.cli.shell import app
from quantline.files import shown
from quantline.report.console import NOT_GOOD_ENOUGH, print_labelled, terminal
from quantline.tools._command import axis_option, shape_option


@app.command("compile")
def compile_command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A float or quantized model.")],
    target: Annotated[str, typer.Option(help="A built-in target, llvm, or a target's file.")],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="The folder.")],
    backend: Annotated[
        str | None,
        typer.Option(
            help="onnxruntime, tensorrt, tvm, openvino, litert or vela. [default: the target's]"
        ),
    ] = None,
    arch: Annotated[
        str | None, typer.Option(help="x86_64, aarch64, or as in sm_86 or ethos-u55-128.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace an earlier build in the folder.")
    ] = False,
    opt_level: Annotated[
        int | None, typer.Option(help="0 to 3, or to 5 for tensorrt. [default: the back end's]")
    ] = None,
    ort_format: Annotated[
        bool, typer.Option("--ort", help="Write onnxruntime's .ort format, in place of .onnx.")
    ] = False,
    c_array: Annotated[
        bool, typer.Option("--c-array", help="Also write a .tflite file as C source.")
    ] = False,
    dimensions: Annotated[list[str] | None, axis_option("-s")] = None,
    shapes: Annotated[list[str] | None, shape_option("-m")] = None,
) -> None:
    """Compile MODEL into a folder that quantline.load runs."""
    with terminal() as progress:
        from quantline.api.compiling import compile_model, shapes_from_flags

        progress.stage_started("compile")
        compiled = compile_model(
            model,
            target,
            output,
            backend=backend,
            arch=arch,
            force=force,
            opt_level=opt_level,
            shapes=shapes_from_flags(model, dimensions or [], shapes or []),
            ort_format=ort_format,
            c_array=c_array,
        )
    console = progress.console
    if compiled.tflite:
        from quantline.report.device_text import float_nodes_text, tflite_lines

        floats = "Nodes in float", float_nodes_text(compiled.tflite.float_nodes)
        for label, text in (floats, *tflite_lines(compiled.tflite)):
            print_labelled(console, label, "default", [text])
    print_labelled(console, "Note", "yellow", compiled.notes)
    print_labelled(console, "Check", "default" if compiled.ok else "red", [compiled.check])
    print_labelled(console, "Compiled", "default", [f"{shown(output)}, with {compiled.backend}"])
    if not compiled.ok:
        raise typer.Exit(NOT_GOOD_ENOUGH)
