"""Graphs and checks that the converters' tests share."""

import numpy as np
from onnx import helper

from graphs import build, normal, run, stored

INF = np.inf
IMAGE = {"x": normal(1, 3, 16, 16)}
u8, i8, u16, f32 = np.uint8, np.int8, np.uint16, np.float32

BFLOAT16_FORMATS = ("with_cast", "vitisqdq", "customqdq", "simulate_bf16", "bf16")


def integers(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape).astype(dtype)


def dims(value):
    return [d.dim_param or d.dim_value for d in value.type.tensor_type.shape.dim]


def exact(model, feed):
    return run(model, feed, optimize=False)


def dequantized(model, node_name, position):
    """The integers and the scale behind a node's input, found without the product's code."""
    (node,) = [node for node in model.graph.node if node.name == node_name]
    (maker,) = [other for other in model.graph.node if node.input[position] in other.output]
    constants = stored(model)
    return constants.get(maker.input[0]), constants[maker.input[1]]


def assert_bias_kept(before, after, layer):
    (old, old_scale), (new, scale) = (dequantized(m, layer, 2) for m in (before, after))
    assert new.dtype == np.int32
    product = dequantized(after, layer, 0)[1] * dequantized(after, layer, 1)[1]
    np.testing.assert_array_equal(scale, product)
    error = new * scale.astype(float) - old * old_scale.astype(float)
    assert (np.abs(error) <= 0.5001 * scale).all()


def in_microsoft_domain(model):
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    for node in model.graph.node:
        node.domain = "com.microsoft" if node.op_type.endswith("Linear") else ""
    return model


def npu_model():
    """One bias, in a Constant, behind two layers with unlike scales; and one behind a MatMul."""
    return build(
        """(float[2, 4] x) => (float[2, 3] one, float[2, 3] two, float[2, 3] three) {
            b = Constant<value = int8[3] {1, -128, 127}>()
            bias = DequantizeLinear(b, bs)
            w2d = DequantizeLinear<axis = 0>(w2, w2s)
            w1d = DequantizeLinear(w1, w1s)
            q = QuantizeLinear(x, s, z)
            d = DequantizeLinear(q, s, z)
            one = Gemm(d, w1d, bias)
            two = Gemm<transB = 1>(d, w2d, bias)
            turned = Transpose(w2d)
            product = MatMul(d, turned)
            three = Add(bias, product)
        }""",
        s=1 / 32,
        z=u8(128),
        bs=1 / 16,
        w1=integers(i8, 4, 3) // 2,
        w1s=1 / 64,
        w2=integers(i8, 3, 4) // 2,
        w2s=f32([1 / 8, 1 / 128, 1 / 256]),
    )


def layer(op, weights, weight_scale, bias, bias_scale, zero_point, scale=0.03, axis=0, opset=17):
    return build(
        f"""(float[1, {len(weights)}, 5, 5] x) => (float[1, {len(weights)}, 5, 5] y) {{
            q = QuantizeLinear(x, s, z)
            d = DequantizeLinear(q, s, z)
            wd = DequantizeLinear<axis = {axis}>(w, ws)
            bd = DequantizeLinear<axis = 0>(b, bs)
            y = {op}(d, wd, bd)
        }}""",
        opset=opset,
        ir_version=10,
        **{"s": scale, "z": zero_point, "w": weights, "ws": weight_scale},
        **{"b": bias, "bs": bias_scale},
    )
