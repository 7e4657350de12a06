"""The share of a file's work that onnxruntime does in integers. It uses nothing of Quantline.

The file runs as a user would run it. Attributes and weights' shapes come from the graph that
onnxruntime saves, and the tensors' types in the profile tell what is integer.
"""

import json
import re
import tempfile
from math import prod
from pathlib import Path

import onnx
import onnxruntime

MULTIPLIES = re.compile("Conv|Gemm|MatMul|Attention|Einsum|LSTM|GRU|RNN")


def profiled_share(path, feed):
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.enable_profiling = 3, True
        options.profile_file_prefix = str(Path(folder, "profile"))
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        # That pass pads float channels to this CPU's vectors, which is no work of the model's.
        session = onnxruntime.InferenceSession(
            str(path), options, disabled_optimizers=["NchwcTransformer"]
        )
        session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_bytes())
        graphs = list(_graphs(onnx.load(options.optimized_model_filepath).graph))
    nodes = {node.name: node for graph in graphs for node in graph.node}
    stored = {t.name: list(t.dims) for graph in graphs for t in graph.initializer}
    work = {True: 0, False: 0}
    for event in events:
        name, told = event["name"].removesuffix("_kernel_time"), event.get("args", {})
        if name != event["name"] and MULTIPLIES.search(told["op_name"]):
            is_integer = "int8" in next(iter(told["input_type_shape"][0]))
            is_integer |= told["op_name"].startswith("DynamicQuantize")
            work[is_integer] += _macs(nodes[name], told, stored)
    return work[True] / (sum(work.values()) or 1)


def _graphs(graph):
    yield graph
    for node in graph.node:
        for item in node.attribute:
            if item.HasField("g"):
                yield from _graphs(item.g)


def _macs(node, told, stored):
    given, (result, *_) = (
        [shape for tensor in told[side] for shape in tensor.values()]
        for side in ("input_type_shape", "output_type_shape")
    )
    settings = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
    x, kind = given[0], node.op_type
    if "Conv" in kind:
        position = 3 if kind == "QLinearConv" else 1
        weight = stored.get(node.input[position]) or given[position]
        return prod(x if "Transpose" in kind else result) * prod(weight) // weight[0]
    if "Gemm" in kind or "MatMul" in kind:
        axes = list(range(len(x)))
        if settings.get("transBatchA"):
            axes = [*axes[1:-1], 0, axes[-1]]
        return prod(result) * x[axes[-2 if settings.get("transA") and len(x) > 1 else -1]]
    if kind == "Attention" and not node.domain:
        return (prod(x) + prod(result)) * given[1][-2]
    raise NotImplementedError(f"this count has no formula for {kind}")
