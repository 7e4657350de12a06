"""LiteRT: a .tflite file, and what TFLite Micro needs to run it."""

from pathlib import Path

import onnx_ir as ir

from quantline.errors import QuantlineError, first_and_more
from quantline.export.tflite import c_array
from quantline.export.tflite.flatbuffer import to_bytes
from quantline.export.tflite.subgraph import Subgraph
from quantline.export.tflite.subgraph import Tensor as Stored
from quantline.export.tflite.writer import translate
from quantline.graph.interface import quantized_node
from quantline.runtime.compilers.base import (
    Built,
    Recipe,
    import_extra,
    require_extra,
    whole_model_step,
)
from quantline.runtime.compilers.manifest import Step, Tensor, TfliteFacts
from quantline.runtime.compilers.shapes import make_static
from quantline.runtime.litert import TfliteSession

FILE = "model.tflite"
_C_NAME = "model_data"


def require(recipe: Recipe) -> None:
    require_extra("tflite", "ai_edge_litert")


def build(model: ir.Model, recipe: Recipe, folder: Path) -> Built:
    built = write_tflite(model, recipe, folder)
    if recipe.c_array:
        write_c_array(folder / FILE)
    if recipe.arch:
        built.notes.append(f"{recipe.arch} has no effect: a .tflite file is the same for any CPU.")
    return built


def write_tflite(model: ir.Model, recipe: Recipe, folder: Path) -> Built:
    library, notes = import_extra("tflite", "ai_edge_litert"), make_static(model, "TFLite")
    is_quantized = quantized_node(model) is not None
    subgraph = translate(model, recipe.signed_pixels, for_npu=recipe.backend == "vela")
    (folder / FILE).write_bytes(to_bytes(subgraph))
    facts = facts_of(subgraph)
    if facts.float_nodes and recipe.target.integer_only:
        cause = f"{first_and_more(facts.float_nodes)} would compute in float" * is_quantized
        raise QuantlineError(
            f"{recipe.target.name} is integer_only, but {cause or 'the model is not quantized'}. "
            f"Convert the float model for {recipe.target.name} and cut any such node off with "
            "output_nodes, or set integer_only: false."
        )
    if recipe.opt_level is not None:
        notes.append("opt_level has no effect: a .tflite file has no levels.")
    return Built(
        library,
        [whole_model_step(model, "litert", "cpu", FILE)],
        notes=notes,
        inputs=[describe_port(subgraph, port) for port in subgraph.inputs],
        outputs=[describe_port(subgraph, port) for port in subgraph.outputs],
        tflite=facts,
    )


def facts_of(subgraph: Subgraph) -> TfliteFacts:
    floats = dict.fromkeys(operator.node for operator in subgraph.float_operators)
    return TfliteFacts(operators=subgraph.operator_counts, float_nodes=list(floats))


def write_c_array(path: Path) -> None:
    header = path.with_name(f"{_C_NAME}.h")
    header.write_text(c_array.header_text(_C_NAME), "ascii")
    source = c_array.source_text(_C_NAME, header.name, path.read_bytes())
    header.with_suffix(".c").write_text(source, "ascii")


def describe_port(subgraph: Subgraph, port: Stored) -> Tensor:
    return Tensor(
        name=port.name,
        dtype=port.dtype,
        shape=port.shape,
        layout=subgraph.layout_of(port),
        scale=port.grid.scale if port.grid else None,
        zero_point=port.grid.zero_point if port.grid else None,
    )


def open_step(
    path: Path, step: Step, library: str, arch: str | None, threads: int
) -> TfliteSession:
    return TfliteSession(path, threads=threads)
