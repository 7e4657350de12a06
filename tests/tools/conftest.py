"""An input file, an output file, and a checked conversion between them."""

import onnx
import pytest


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.onnx"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out" / "out.onnx"


@pytest.fixture
def convert(source, output):
    """Also checks that the input is untouched and the result valid."""

    def converted(tool, model, *arguments, **options):
        onnx.save(model, source)
        before = source.read_bytes()
        result = tool(source, output, *arguments, **options)
        assert source.read_bytes() == before
        onnx.checker.check_model(output, full_check=True)
        return onnx.load(output), result

    return converted
