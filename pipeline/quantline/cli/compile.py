"""`compile` turns a model into a deployable folder, and `bench` times that folder."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from quantline.cli.shell import app
from quantline.files import shown
from quantline.report.console import fail, print_labelled, terminal
from quantline.tools._command import axis_option, shape_option

_MISMATCH = "the folder's results are too far from onnxruntime's. Do not ship it."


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
        str | None,
        typer.Option(
            help="x86_64 or aarch64; a GPU or NPU, as in sm_86 or ethos-u55-128; or for tvm a CPU, "
            "as in cascadelake or cortex-a76. [default for tvm: this machine's]"
        ),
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
    tune: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Search this long for faster CPU kernels, with tvm."),
    ] = None,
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
            tune=tune,
        )
    console = progress.console
    if compiled.tflite:
        from quantline.report.device_text import float_nodes_text, tflite_lines

        floats = "Nodes in float", float_nodes_text(compiled.tflite.float_nodes)
        for label, text in (floats, *tflite_lines(compiled.tflite)):
            print_labelled(console, label, "default", [text])
    for note in compiled.notes:
        print_labelled(console, "Warning" if note == compiled.warning else "Note", "yellow", [note])
    print_labelled(console, "Check", "default" if compiled.ok else "red", [compiled.check])
    print_labelled(console, "Speed", "default", filter(None, [compiled.speed]))
    print_labelled(console, "Compiled", "default", [f"{shown(output)}, with {compiled.backend}"])
    if not compiled.ok:
        fail(console, "Failed", [_MISMATCH])


@app.command()
def bench(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A compiled folder.")],
    threads: Annotated[
        int | None, typer.Option(help="For both models. [default: one for each core]")
    ] = None,
    model: Annotated[
        Path | None,
        typer.Option(
            "--model",
            metavar="MODEL",
            help="The float model, or the quantized one that was compiled. "
            "[default: the folder's stand-in]",
        ),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="A folder or zip of tensors, on which to compare the results with MODEL's. "
            "[default: random inputs]",
        ),
    ] = None,
    wants_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time FOLDER beside the float model in onnxruntime, and check its results."""
    with terminal() as progress:
        from quantline.api.compiling import bench_folder
        from quantline.report.bench import print_bench

        result = bench_folder(folder, threads, model, data)  # a moving bar would disturb the timing
    if wants_json:
        print(result.model_dump_json(indent=1))
    else:
        print_bench(progress.console, result)
    if result.matches is False:
        fail(Console(stderr=True) if wants_json else progress.console, "Failed", [_MISMATCH])
