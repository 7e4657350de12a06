"""The kernels that onnxruntime calls in one run of a model, with their shapes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from quantline.graph.macs import Shape
from quantline.runtime.onnxruntime import OnnxRuntime
from quantline.signature import Feed

_NUMBERED = re.compile(r"node(\d+)\.")


@dataclass(frozen=True)
class Call:
    op_type: str
    inputs: list[Shape]  # without the optional ones that are left out
    outputs: list[Shape]
    node: ir.Node | None  # that it runs, or that a fused kernel is named after


def kernel_calls(
    model: ir.Model, feed: Feed, operator_libraries: Sequence[Path], optimize: bool
) -> list[Call]:
    """A node in a loop has a call for each turn, and one in a branch that is not taken has none."""
    nodes, numbered = list(model.graph.all_nodes()), model.clone()
    # Names may be missing or repeated, and onnxruntime writes them into its JSON unescaped.
    for number, node in enumerate(numbered.graph.all_nodes()):
        node.name = f"node{number}."
    calls = []
    for event in OnnxRuntime(operator_libraries).profile(numbered, feed, optimize):
        if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            told, found = event["args"], _NUMBERED.search(event["name"])
            shapes = _shapes(told["input_type_shape"]), _shapes(told["output_type_shape"])
            calls.append(Call(told["op_name"], *shapes, nodes[int(found[1])] if found else None))
    return calls


def _shapes(tensors: Sequence[Mapping[str, Shape]]) -> list[Shape]:
    return [shape for tensor in tensors for shape in tensor.values()]
