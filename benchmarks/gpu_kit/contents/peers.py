"""The float model in onnxruntime and in PyTorch, as far as this machine has them."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

Peer = tuple[Callable[[], object], Callable[[], object]]  # a run, and the wait for its end


def available(folder: Path, inputs: list[np.ndarray]) -> Iterator[tuple[str, Callable[[], Peer]]]:
    for precision in ("float16", "float32"):
        if find_spec("torch"):
            yield f"PyTorch, {precision}", partial(_torch, folder, inputs, precision)
            yield f"PyTorch's CUDA graph, {precision}", partial(_graph, folder, inputs, precision)
        if find_spec("onnxruntime"):
            yield f"onnxruntime, {precision}", partial(_onnxruntime, folder, inputs, precision)


def _onnxruntime(folder: Path, inputs: list[np.ndarray], precision: str) -> Peer:
    import onnxruntime

    onnxruntime.preload_dlls()  # cuDNN may come from a Python package
    path, provider = str(folder / f"{precision}.onnx"), "CUDAExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise RuntimeError("This build of onnxruntime has no CUDA provider.")
    session = onnxruntime.InferenceSession(path, providers=[provider])
    binding = session.io_binding()
    for port, array in zip(session.get_inputs(), inputs, strict=True):
        binding.bind_ortvalue_input(
            port.name, onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda")
        )
    for port in session.get_outputs():
        binding.bind_output(port.name, "cuda")
    return partial(session.run_with_iobinding, binding), binding.synchronize_outputs


def _torch(folder: Path, inputs: list[np.ndarray], precision: str) -> Peer:
    import torch

    torch.backends.cudnn.benchmark = True
    return torch_model(folder, inputs, precision, "cuda"), torch.cuda.synchronize


def _graph(folder: Path, inputs: list[np.ndarray], precision: str) -> Peer:
    """At batch 1, an eager run mostly waits for Python. A replay of its launches does not."""
    import torch

    run, wait = _torch(folder, inputs, precision)
    for _ in range(3):  # cuDNN picks its algorithms
        run()
    wait()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return lambda _keeps_tensors=run: graph.replay(), wait


def torch_model(folder: Path, inputs: list[np.ndarray], precision: str, device: str) -> Any:
    """Return an eager run of graph.json with channels last, as a module's `forward` would be."""
    import torch

    graph = json.loads((folder / "graph.json").read_text("utf-8"))

    def placed(values: Any) -> Any:
        tensor = torch.as_tensor(values).to(device, getattr(torch, precision))
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

    tensors = dict(zip(graph["inputs"], map(placed, inputs), strict=True))
    for name, given in graph["constants"].items():
        made_up = np.full(given["shape"], 1 / np.prod(given["shape"][1:]))
        tensors[name] = placed(given.get("values", made_up)) if given["is_float"] else None
    steps = [(_operator(node), node["inputs"], node["outputs"]) for node in graph["nodes"]]

    @torch.inference_mode()
    def run() -> dict[str, Any]:
        for operator, sources, results in steps:
            result = operator(*map(tensors.get, sources))
            tensors.update(zip(results, result if len(results) > 1 else [result], strict=True))
        return tensors

    return run


def _operator(node: dict[str, Any]) -> Callable[..., Any]:
    import torch
    from torch.nn import functional

    get, shape = node["attributes"].get, node["shapes"][0]
    window = {"stride": get("strides", 1), "padding": get("pads", [0] * 4)[:2]}
    axis, parts = get("axis", -1), [one[get("axis", -1)] for one in node["shapes"]]
    operators = {
        "Conv": partial(functional.conv2d, groups=get("group", 1), **window),
        "MaxPool": partial(functional.max_pool2d, kernel_size=get("kernel_shape"), **window),
        "GlobalAveragePool": partial(functional.adaptive_avg_pool2d, output_size=1),
        "Gemm": lambda x, w, b=None: functional.linear(x, w if get("transB") else w.T, b),
        "Concat": lambda *x: torch.cat(x, axis),
        "Split": lambda x, *_: x.split(parts, axis),
        "Resize": lambda x, *_: functional.interpolate(x, shape[2:]),
        "Transpose": lambda x: x.permute(get("perm")),
        "Softmax": lambda x: x.softmax(axis),
        **dict.fromkeys(("Reshape", "Flatten", "Squeeze"), lambda x, *_: x.reshape(shape)),
        **{name: getattr(torch, name.lower()) for name in ("Add", "Sub", "Mul", "Div")},
        **{name: getattr(torch, name.lower()) for name in ("Relu", "Sigmoid")},
    }
    if node["type"] not in operators:
        raise RuntimeError(f"The kit cannot run {node['type']} in PyTorch.")
    return operators[node["type"]]
