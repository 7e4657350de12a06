"""Round the tensors of a float16 model to block floating point."""

from quantline.signature import Shapes
from quantline.tools._command import command_for, run_command
from quantline.tools._converter import Converted, PathLike
from quantline.tools._float_formats import convert_to_bfp16


def convert_fp16_to_bfp16(
    input: PathLike,
    output: PathLike,
    *,
    save_as_external_data: bool = False,
    shapes: Shapes | None = None,
) -> Converted:
    """Round to BFP16: blocks of 8 share an exponent, and keep a sign and 7 bits each."""
    return convert_to_bfp16(input, output, "fp16", save_as_external_data, shapes)


command = command_for(convert_fp16_to_bfp16, __doc__)

if __name__ == "__main__":
    run_command(command)
