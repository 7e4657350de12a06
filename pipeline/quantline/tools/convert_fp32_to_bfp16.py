"""Round the tensors of a float32 model to block floating point."""

import onnx_ir as ir

from quantline.tools import _float_formats as formats
from quantline.tools._command import command_for, run_command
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


command = command_for(convert_fp32_to_bfp16, __doc__)

if __name__ == "__main__":
    run_command(command)
