"""Writing a product of queries and keys in integers, with both ranges found at run time."""

import numpy as np
import onnx_ir as ir

from quantline.graph.editing import Builder, name_of, take_over
from quantline.quantize.grid import MIN_SCALE
from quantline.quantize.weights import LIMIT


def key_limit(limit_pairs: bool) -> int:
    """Where kernels saturate, two neighbouring keys may sum to 128 at most."""
    return (LIMIT + 1) // 2 if limit_pairs else LIMIT


def write_score_product(node: ir.Node, builder: Builder, limit_pairs: bool) -> str:
    """The keys are int8, as onnxruntime uses VNNI for no other type. Returns their name."""
    name, (queries, keys) = name_of(node), node.inputs

    def number(label: str, value: float, dtype: type = np.float32) -> ir.Value:
        return builder.constant(f"{name}_{label}", np.array(value, dtype))

    parts = (f"{name}_queries_{part}" for part in ("quantized", "scale", "zero_point"))
    unsigned, query_scale, query_zero = builder.node(
        "DynamicQuantizeLinear", [queries], *parts
    ).outputs
    sizes = builder.op("Abs", [keys], f"{name}_key_sizes")
    peak = builder.op("ReduceMax", [sizes], f"{name}_key_peak", keepdims=0)
    step = builder.op("Div", [peak, number("key_limit", key_limit(limit_pairs))], f"{name}_step")
    key_scale = builder.op("Max", [step, number("tiny", MIN_SCALE)], f"{name}_keys_scale")
    key_zero = number("keys_zero_point", 0, np.int8)
    signed = builder.op("QuantizeLinear", [keys, key_scale, key_zero], f"{name}_keys_quantized")
    sums = builder.op("MatMulInteger", [unsigned, signed, query_zero, key_zero], f"{name}_sums")
    real = builder.op("Cast", [sums], f"{name}_float", to=ir.DataType.FLOAT)
    scale = builder.op("Mul", [query_scale, key_scale], f"{name}_scale")
    take_over(node.outputs[0], builder.op("Mul", [real, scale], f"{name}_dequantized"))
    return name_of(signed)
