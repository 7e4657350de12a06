"""The scales of a model's inputs and outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantline import io_quant
from quantline.errors import QuantlineError
from quantline.files import is_tflite


def io_quantization(model: object) -> io_quant.Interface:
    """Return the scale and zero point of each input and output of any model.

    `model` is the path of an .onnx or .tflite file, a ModelProto or an onnxruntime session.
    """
    if isinstance(model, str | Path) and is_tflite(Path(model)):
        return inspect_model(Path(model)).interface
    with _as_bad_input():
        return io_quant.read(model)


def inspect_model(path: Path) -> io_quant.Survey:
    if is_tflite(path):
        from quantline.export.tflite.flatbuffer import read_subgraph

        subgraph = read_subgraph(path)
        return io_quant.Survey(subgraph.interface, subgraph.operator_counts, None)
    with _as_bad_input():
        return io_quant.survey(path)


@contextmanager
def _as_bad_input() -> Iterator[None]:
    try:
        yield
    except io_quant.ModelError as error:
        raise QuantlineError(str(error)) from error
