"""Which nodes onnxruntime really runs in integers, read from its own optimized graph."""

import tempfile
from pathlib import Path

import onnx

from quantline.runtime.onnxruntime import Session
from quantline.signature import Detached

_INTEGER_PRODUCTS = frozenset(
    {
        "ConvInteger",
        "DynamicQuantizeMatMul",
        "MatMulInteger",
        "MatMulIntegerToFloat",
        "QGemm",
        "QLinearConv",
        "QLinearMatMul",
    }
)


def integer_kernel_names(model: bytes | Path | Detached, label: str) -> set[str]:
    """The names of the integer product kernels, and of all that they read."""
    with tempfile.TemporaryDirectory() as folder:
        fused = Path(folder) / "fused.onnx"
        Session(model, label, save_fused=fused)
        nodes = onnx.load(fused, load_external_data=False).graph.node
    return {
        name
        for node in nodes
        if node.op_type in _INTEGER_PRODUCTS
        for name in (node.name, *node.input)
    }
