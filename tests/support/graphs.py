"""Small models from text, and running them in onnxruntime as an oracle."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator


def normal(*shape, seed=0, scale=1.0):
    random = np.random.default_rng([seed, *shape])
    return (random.standard_normal(shape) * scale).astype(np.float32)


def weight(*shape, seed=0):
    """Scaled so that a layer keeps its input's variance."""
    return normal(*shape, seed=seed, scale=np.prod(shape[1:]) ** -0.5)


def build(text, opset=17, ir_version=8, **constants):
    """`text` is `(inputs) => (outputs) { nodes }`. A node is named after its first output."""
    header = f'<ir_version: {ir_version}, opset_import: ["" : {opset}]> test '
    model = onnx.parser.parse_model(header + text)
    for name, value in constants.items():
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for node in model.graph.node:
        node.name = node.name or node.output[0]
    return model


def batch_norm(channels, prefix="", seed=0):
    return {
        f"{prefix}gamma": 1 + normal(channels, seed=seed + 1, scale=0.2),
        f"{prefix}beta": normal(channels, seed=seed + 2, scale=0.2),
        f"{prefix}mean": normal(channels, seed=seed + 3, scale=0.2),
        f"{prefix}variance": 0.5 + normal(channels, seed=seed + 4) ** 2,
    }


def residual_net(shape="N, 3, 16, 16"):
    return build(
        f"""(float[{shape}] x) => (float[N, 10] y) {{
            stem = Conv<pads = [1, 1, 1, 1]>(x, w1)
            norm = BatchNormalization(stem, gamma, beta, mean, variance)
            act = Relu(norm)
            pool = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(act)
            inner = Conv<pads = [1, 1, 1, 1]>(pool, w2, b2)
            sum = Add(inner, pool)
            act2 = Relu(sum)
            last = Conv(act2, w3)
            mean_pool = GlobalAveragePool(last)
            flat = Flatten(mean_pool)
            y = Gemm<transB = 1>(flat, w4, b4)
        }}""",
        w1=weight(32, 3, 3, 3),
        w2=weight(32, 32, 3, 3),
        b2=normal(32),
        w3=weight(64, 32, 3, 3),
        w4=weight(10, 64),
        b4=normal(10),
        **batch_norm(32),
    )


def _source(model):
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)


def run(model, feed, optimize=True):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(_source(model), options).run(None, feed)


def operators(model):
    model = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
    return Counter(node.op_type for node in model.graph.node)


def runtime_operators(model):
    """The operators of the graph that onnxruntime really runs, at its default settings."""
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.optimized_model_filepath = str(Path(folder) / "optimized.onnx")
        onnxruntime.InferenceSession(_source(model), options)
        return operators(options.optimized_model_filepath)


def sqnr(reference, candidate):
    reference, candidate = np.asarray(reference, float), np.asarray(candidate, float)
    return 10 * np.log10(np.sum(reference**2) / (np.sum((reference - candidate) ** 2) + 1e-30))


def stored(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def graphs_in(model):
    """The main graph, and every body within it."""
    graphs = [(model if isinstance(model, onnx.ModelProto) else onnx.load(model)).graph]
    for graph in graphs:
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    return graphs


def all_operators(model):
    return Counter(node.op_type for graph in graphs_in(model) for node in graph.node)


def all_stored(model):
    tensors = (tensor for graph in graphs_in(model) for tensor in graph.initializer)
    return list(map(onnx.numpy_helper.to_array, tensors))


def large_tensors(model, least):
    """How many stored tensors of each type have at least so many values."""
    return Counter(array.dtype.name for array in all_stored(model) if array.size >= least)


def read_types(path):
    """For each node, the integer type behind each input; None where that is not dequantized."""
    model = onnx.load(path)
    constants = stored(model)
    types = {
        node.output[0]: constants.get(node.input[0], constants[node.input[-1]]).dtype.name
        for node in model.graph.node
        if node.op_type == "DequantizeLinear"
    }
    return {node.name: [types.get(name) for name in node.input] for node in model.graph.node}


def two_inputs():
    return build(
        """(float[batch, 8] a, float[batch, steps, 8] b) => (float[batch, steps, 4] y) {
            sum = Add(a, b)
            y = MatMul(sum, w)
        }""",
        w=weight(8, 4),
    )


def reference(model, feed):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feed)


def nhwc_classifier():
    return build(
        """(float[1, 8, 8, 3] x) => (float[1, 4, 6] y) {
            planes = Transpose<perm = [0, 3, 1, 2]>(x)
            first = Conv<strides = [2, 2]>(planes, w1)
            act = Relu(first)
            logits = Conv<strides = [2, 2]>(act, w2)
            rows = Reshape(logits, shape)
            turned = Transpose<perm = [0, 2, 1]>(rows)
            y = Softmax(turned)
        }""",
        w1=weight(16, 3, 2, 2),
        w2=weight(6, 16, 2, 2),
        shape=[1, 6, 4],
    )
