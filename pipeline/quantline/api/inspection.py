"""The scales of a model's inputs and outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantline import io_quant
from quantline.errors import QuantlineError


def io_quantization(model: object) -> io_quant.Interface:
    """Return the scale and zero point of each input and output of any ONNX model.

    `model` is the path of an .onnx file, a ModelProto or an onnxruntime session.
    """
    with _as_bad_input():
        return io_quant.read(model)


def inspect_model(path: Path) -> io_quant.Survey:
    with _as_bad_input():
        return io_quant.survey(path)


@contextmanager
def _as_bad_input() -> Iterator[None]:
    try:
        yield
    except io_quant.ModelError as error:
        raise QuantlineError(str(error)) from error
