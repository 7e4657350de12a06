"""Round the tensors of a float32 model to block floating point."""

import onnx_ir as ir

from quantline.tools import _float_formats as formats
from quantline.tools._command import (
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


def convert_fp32_to_bfp16(
    input: PathLike,
    output: PathLike,
    *,
    save_as_external_data: bool = False,
    shapes: Shapes | None = None,
) -> Converted:
    """Blocks of 8 share an exponent, and keep a sign and 7 bits each."""
    return convert_file(
        input,
        output,
        lambda model: formats.to_blocks(model, ir.DataType.FLOAT),
        save_as_external_data=save_as_external_data,
        shapes=shapes,
    )


def command(
    files: Files = None,
    input: Input = None,
    output: Output = None,
    save_as_external_data: ExternalData = False,
    shapes: InputShapes = None,
) -> None:
    """Round the tensors of a float32 model to block floating point."""
    show(
        lambda: convert_fp32_to_bfp16(
            *two_paths(files, input, output),
            save_as_external_data=save_as_external_data,
            shapes=parse_shapes(shapes),
        )
    )


if __name__ == "__main__":
    run_command(command)
