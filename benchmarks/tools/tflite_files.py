"""Writes a benchmark's models as .tflite files."""

import tempfile
from pathlib import Path

import quantline
from benchmarks.cache import ModelFolder
from benchmarks.errors import BenchmarkError
from quantline.api.compiling import compile_model


def float_tflite(folder: ModelFolder) -> Path:
    """The float model after clean-up: the baseline in LiteRT, and what the peer starts from."""
    with tempfile.TemporaryDirectory() as scratch:
        quantline.from_onnx(folder.float_model).save(cleaned := Path(scratch, "float.onnx"))
        return as_tflite(folder, cleaned, folder.float_model.with_suffix(".tflite"))


def as_tflite(folder: ModelFolder, model: Path, destination: Path) -> Path:
    shapes = {name: array.shape for name, array in folder.evaluation[0].items()}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            compiled = compile_model(model, "tflite", Path(scratch, "compiled"), shapes=shapes)
        except quantline.QuantlineError as error:
            raise BenchmarkError(str(error)) from error
        destination.write_bytes((compiled.path / "model.tflite").read_bytes())
    return destination
