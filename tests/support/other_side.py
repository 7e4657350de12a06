"""The other side's own tools and rules, as oracles for the files that we hand over."""

import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import onnx

PAIR = ("QuantizeLinear", "DequantizeLinear")
_RUN = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
numpy.savez(sys.argv[3], *session.run(None, dict(numpy.load(sys.argv[2]))))
"""


@cache
def _tensorrt_builder():
    import tensorrt_rtx

    from quantline.runtime.compilers.tensorrt_engine import _logger  # a process has only one

    return tensorrt_rtx, _logger(tensorrt_rtx), tensorrt_rtx.Builder(_logger(tensorrt_rtx))


def tensorrt_errors(path):
    """What its parser says of the file, by node."""
    library, logger, builder = _tensorrt_builder()
    network = builder.create_network(1 << int(library.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = library.OnnxParser(network, logger)
    parser.parse(Path(path).read_bytes())
    return {e.node_name(): e.desc() for e in map(parser.get_error, range(parser.num_errors))}


def run_in_openvino(path, feeds):
    from quantline.runtime.openvino import import_openvino  # which sends no telemetry

    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = import_openvino().Core().compile_model(str(path), "CPU", settings)
    read = {name for port in compiled.inputs for name in port.get_names()}
    return [compiled({n: x for n, x in feed.items() if n in read}).to_tuple() for feed in feeds]


def loose_qnn_nodes(path):
    """The nodes that onnxruntime's QNN provider would not take as one quantized unit, and why."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    stored = {tensor.name for tensor in graph.initializer}
    makers = {name: node for node in graph.node for name in node.output}
    real, found = onnx.TensorProto.FLOAT, {}

    def readers(name):
        after = [node for node in graph.node if name in node.input]
        is_fused = len(after) == 1 and after[0].op_type in ("Relu", "Clip")
        return readers(after[0].output[0]) if is_fused else after

    for node in (node for node in graph.node if node.op_type not in PAIR):
        data = node.input[: 1 if node.op_type in ("Clip", "Pad", "Resize") else None]
        before = [makers.get(name) for name in data if types.get(name) == real]
        ends = [name for name in node.output if types.get(name) == real]
        after = [reader for name in ends for reader in readers(name)]
        if node.op_type in ("Relu", "Clip") and before[0] and before[0].op_type not in PAIR:
            continue  # fused into the node before it
        if node.op_type == "Shape" or stored.issuperset(filter(None, node.input)):
            continue
        if not all(other and other.op_type in PAIR for other in (*before, *after)):
            found[node.name] = "float"
            continue
        has_weights = node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")
        has_weights |= node.op_type.endswith(("InstanceNormalization", "LayerNormalization"))
        if len({types[n.input[2]] for n in (*before[: 1 if has_weights else None], *after)}) > 1:
            found[node.name] = "mixed types"
    return found


def old_onnxruntime(folder, version):
    """Install a release in a venv of its own. Return a function that runs a model there."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    python = Path(folder, "Scripts" if sys.platform == "win32" else "bin", "python")
    packages = ["--no-deps", f"onnxruntime=={version}", "numpy<2"]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)

    def run(model, feed):
        np.savez(given := Path(folder, "feed.npz"), **feed)
        results = Path(folder, "results.npz")
        subprocess.run([python, "-I", "-c", _RUN, model, given, results], check=True)
        return list(np.load(results).values())

    return run
