"""TensorRT: an engine for each part of the graph that it takes, and onnxruntime for the rest."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes

from quantline.data.random import random_shape
from quantline.errors import QuantlineError, RuntimeRefusal
from quantline.export.byte_tensors import cast_bytes_first
from quantline.graph.editing import is_op, name_of
from quantline.graph.interface import quantized_node
from quantline.graph.io import serialize
from quantline.graph.standardize import standardize
from quantline.runtime.compilers.base import Built, Recipe, require_extra, whole_model_step
from quantline.runtime.compilers.cuda import find_gpu
from quantline.runtime.compilers.manifest import Step
from quantline.runtime.compilers.onnxruntime_calls import output_types
from quantline.runtime.compilers.partition import Part, reads, split
from quantline.runtime.compilers.shapes import input_specs, is_static, make_static, set_shapes
from quantline.runtime.compilers.tensorrt_engine import Engine, TensorRT
from quantline.runtime.onnxruntime import OnnxRuntime
from quantline.signature import Shapes

CLASSIC, RTX = "tensorrt", "tensorrt_rtx"
_TYPE = ir.DataType
_PAIR = ("QuantizeLinear", "DequantizeLinear")
# It would narrow others silently, such as float64 to float32.
_EDGE_TYPES = (
    *(_TYPE.FLOAT, _TYPE.FLOAT16, _TYPE.BOOL),
    *(_TYPE.INT8, _TYPE.UINT8, _TYPE.INT32, _TYPE.INT64),
)


def require(recipe: Recipe) -> None:
    library_name()


def library_name() -> str:
    """Choose the package. Classic TensorRT times kernels as it builds, so it needs the GPU."""
    if find_spec(CLASSIC) and find_gpu():
        return CLASSIC
    if find_spec(CLASSIC) and not find_spec(RTX):
        raise QuantlineError(
            "tensorrt builds only on an NVIDIA GPU, and none was found. tensorrt-rtx needs none: "
            'in a clone of Quantline, run: pip install ".[tensorrt]"'
        )
    require_extra("tensorrt", RTX)
    return RTX


def partition(model: ir.Model) -> list[Part]:
    """Split the model as `build` would, with small sizes for its dynamic axes."""
    library = TensorRT(library_name())
    return _split(_with_sizes(model, None), library)


def refused_nodes(model: ir.Model, shapes: Shapes | None) -> list[ir.Node]:
    """Return the nodes that the parser does not take, of the model as it is."""
    library, model = TensorRT(library_name()), _with_sizes(model, shapes)
    _complete_types(model)
    if not library.parse(serialize(model))[1]:
        return []
    return _outside(split(model, partial(_refusals, library))) or list(model.graph)


def _outside(parts: list[Part]) -> list[ir.Node]:
    """Return the nodes that are left to onnxruntime for their own sake, each once."""
    left = [node for part in parts if not part.supported for node in part.model.graph]
    return list({name_of(node): node for node in left if not _serves_another(node)}.values())


def _serves_another(node: ir.Node) -> bool:
    """Tell whether it is a Q/DQ node that is in a part only for the node that reads it."""
    readers = node.outputs[0].consumers()
    return is_op(node, *_PAIR) and any(not is_op(r, *_PAIR) or _serves_another(r) for r in readers)


def _with_sizes(model: ir.Model, shapes: Shapes | None) -> ir.Model:
    model = model.clone()
    standardize(model)
    OnnxRuntime().open(serialize(model), "the model", optimize=False)
    set_shapes(model, shapes or {spec.name: random_shape(spec) for spec in input_specs(model)})
    return model


def build(model: ir.Model, recipe: Recipe, folder: Path) -> Built:
    notes, library = make_static(model, "TensorRT"), TensorRT(library_name())
    parts, steps = _split(model, library), []
    if not any(part.supported for part in parts):
        raise RuntimeRefusal("TensorRT takes no node of this model. Use the back end onnxruntime.")
    arch = library.arch_for(recipe.arch)
    for number, part in enumerate(parts):
        if part.supported:
            step = whole_model_step(part.model, "tensorrt", "cuda", f"part{number}.engine")
            content = library.build_engine(serialize(part.model), arch, recipe.opt_level)
        else:
            step = whole_model_step(part.model, "onnxruntime", "cpu", f"part{number}.onnx")
            content = serialize(part.model)
        (folder / step.file).write_bytes(content)
        steps.append(step.model_copy(update={"nodes": list(part.nodes)}))
    notes += _left_out(parts)
    if library.name == RTX and quantized_node(model):
        notes.append(
            "TensorRT-RTX documents int8 only for the weights of matrix products, so other layers "
            "may be no faster than float. On a GPU, the package tensorrt is used if installed."
        )
    return Built(library.module, steps, arch, notes, [part.model for part in parts])


def _split(model: ir.Model, library: TensorRT) -> list[Part]:
    _complete_types(model)
    cast_bytes_first(model)
    passes.RemoveUnusedNodesPass()(model)
    return split(model, partial(_refusals, library))


def _complete_types(model: ir.Model) -> None:
    """Have onnxruntime infer the missing types, since any tensor may become a part's input."""
    values = (value for node in model.graph for value in node.outputs if value.name)
    unknown = {name_of(value): value for value in values if not (value.type and is_static(value))}
    if not unknown:
        return
    inferred = output_types(serialize(model, expose=unknown))
    for name, value in unknown.items():
        kind, shape = inferred[name]
        if value.type is None and kind.startswith("tensor("):
            value.dtype = ir.DataType[kind.removeprefix("tensor(").removesuffix(")").upper()]
        if shape and all(isinstance(size, int) for size in shape):
            value.shape = ir.Shape(shape)


def _refusals(library: TensorRT, part: ir.Model) -> set[str]:
    """Name the nodes that TensorRT refuses, or whose tensors cannot have a fixed buffer."""
    graph = part.graph

    def touching(names: set[str]) -> set[str]:
        return {
            name_of(node)
            for node in graph
            if any(value.name in names for value in (*reads(node), *node.outputs))
        }

    edges = (*graph.inputs, *graph.outputs)
    odd = [v for v in edges if not isinstance(v.type, ir.TensorType) or v.dtype not in _EDGE_TYPES]
    if unfit := [*odd, *(value for value in graph.inputs if not is_static(value))]:
        return touching(set(map(name_of, unfit)))
    network, errors = library.parse(serialize(part))
    if errors:
        names = set(map(name_of, graph))
        return names.intersection(errors) or names
    return touching(library.unsized_tensors(network))


def _left_out(parts: list[Part]) -> list[str]:
    if not (own := _outside(parts)):
        return []
    kinds = ", ".join(dict.fromkeys(node.op_type for node in own))
    return [
        f"TensorRT does not take {len(own)} node(s), first {own[0].name} ({kinds}). They run in "
        f"onnxruntime on the CPU, which splits the model into {len(parts)} parts."
    ]


def open_step(path: Path, step: Step, library: str, arch: str | None, threads: int) -> Engine:
    return Engine(path, step, CLASSIC if library == CLASSIC else RTX)
