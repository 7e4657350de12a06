"""Convert a float32 model to bfloat16."""

import onnx_ir as ir

from quantline.tools import _float_formats as formats
from quantline.tools._command import Bfloat16Format, command_for, run_command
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


command = command_for(convert_fp32_to_bf16, __doc__, format=Bfloat16Format)

if __name__ == "__main__":
    run_command(command)
