"""Convert a float16 model to bfloat16."""

from quantline.signature import Shapes
from quantline.tools._command import Bfloat16Format, command_for, run_command
from quantline.tools._converter import Converted, PathLike
from quantline.tools._float_formats import convert_to_bfloat16


def convert_fp16_to_bf16(
    input: PathLike,
    output: PathLike,
    format: str = "with_cast",
    *,
    save_as_external_data: bool = False,
    shapes: Shapes | None = None,
) -> Converted:
    """Write the model in the `format` with_cast, vitisqdq, customqdq, simulate_bf16 or bf16."""
    return convert_to_bfloat16(input, output, "fp16", format, save_as_external_data, shapes)


command = command_for(convert_fp16_to_bf16, __doc__, format=Bfloat16Format)

if __name__ == "__main__":
    run_command(command)
