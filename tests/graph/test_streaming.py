"""A file written piece by piece, against protobuf's own."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from graphs import build, normal
from quantline.graph.io import save_model


@pytest.mark.parametrize("size", [1, 4096, 4097, 2**19 + 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, np.int64])
def test_it_parses_to_the_same_message(tmp_path, size, dtype):
    table = (normal(size, 2) * 50).astype(dtype)
    text = "(int64[2] x) => (float[2, 2] y) { g = Gather(table, x) y = Cast<to = 1>(g) }"
    model = ir.from_proto(build(text, table=table))
    model.graph.initializers["table"].const_value = ir.Tensor(
        np.asfortranarray(table), name="table"
    )
    model.metadata_props["author"] = "é"
    save_model(model, tmp_path / "m.onnx")
    assert onnx.load(tmp_path / "m.onnx") == ir.to_proto(model)
