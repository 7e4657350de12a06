"""Convert a float32 model to bfloat16."""

import onnx_ir as ir

from quantline.tools import _float_formats as formats
from quantline.tools._command import (
    Bfloat16Format,
    ExternalData,
    Files,
    Input,
    InputShapes,
    Output,
    parse_shapes,
    run_command,
    show,
    two_paths,
)
from quantline.tools._converter import Converted, PathLike, Shapes, convert_file


def convert_fp32_to_bf16(
    input: PathLike,
    output: PathLike,
    format: str = "with_cast",
    *,
    save_as_external_data: bool = False,
    shapes: Shapes | None = None,
) -> Converted:
    """`format` is with_cast, vitisqdq, customqdq, simulate_bf16 or bf16."""
    form = formats.check_form(format)
    return convert_file(
        input,
        output,
        lambda model: formats.to_bfloat16(model, ir.DataType.FLOAT, form),
        save_as_external_data=save_as_external_data,
        shapes=shapes,
    )


def command(
    files: Files = None,
    input: Input = None,
    output: Output = None,
    form: Bfloat16Format = "with_cast",
    save_as_external_data: ExternalData = False,
    shapes: InputShapes = None,
) -> None:
    """Convert a float32 model to bfloat16."""
    show(
        lambda: convert_fp32_to_bf16(
            *two_paths(files, input, output),
            form,
            save_as_external_data=save_as_external_data,
            shapes=parse_shapes(shapes),
        )
    )


if __name__ == "__main__":
    run_command(command)
