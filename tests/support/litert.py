"""Running and reading a .tflite file with LiteRT's own interpreter, as an oracle."""

from collections import Counter

import numpy as np


def interpreter(path, xnnpack=True):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    opened = Interpreter(str(path), num_threads=1, experimental_op_resolver_type=kernels)
    opened.allocate_tensors()
    return opened


def run_tflite(path, feed, xnnpack=True):
    """Takes and gives real values, and applies the scales that the file has."""
    opened = interpreter(path, xnnpack)
    for port in opened.get_input_details():
        array, (scale, zero_point) = feed[port["name"]], port["quantization"]
        if array.dtype != port["dtype"]:
            limits = np.iinfo(port["dtype"])
            array = np.clip(np.rint(array / scale) + zero_point, limits.min, limits.max)
        opened.set_tensor(port["index"], array.astype(port["dtype"]))
    opened.invoke()
    results = []
    for port in opened.get_output_details():
        array, (scale, zero_point) = opened.get_tensor(port["index"]), port["quantization"]
        results.append((array.astype(np.float32) - zero_point) * scale if scale else array)
    return results


def tflite_operators(path):
    return Counter(op["op_name"] for op in interpreter(path, xnnpack=False)._get_ops_details())


def float_arithmetic(path):
    """The operators that touch a float tensor, other than to convert an input or an output."""
    opened = interpreter(path, xnnpack=False)
    floats = {t["index"] for t in opened.get_tensor_details() if t["dtype"] == np.float32}
    ports = {port["index"] for port in (*opened.get_input_details(), *opened.get_output_details())}
    found = []
    for op in opened._get_ops_details():
        allowed = ports if op["op_name"].endswith("QUANTIZE") else set()
        if (floats - allowed) & {*op["inputs"], *op["outputs"]}:
            found.append(op["op_name"])
    return found
