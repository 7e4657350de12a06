"""Writes the quantized model and its plan, and opens that model again as it is shipped."""

from pathlib import Path

import onnx
import onnx_ir as ir

from quantline.export.own_operators import has_own_operators, with_own_operators
from quantline.export.qdq import Exported
from quantline.export.stamp import stamp
from quantline.files import write_atomically
from quantline.graph.editing import is_op, name_of
from quantline.graph.io import load_model, runnable_file, save_model
from quantline.graph.large import is_large
from quantline.graph.layers import find_layers
from quantline.graph.streaming import file_pieces
from quantline.metrics.evaluator import Candidate
from quantline.quantize.quantized_graph import QuantizedGraph
from quantline.runtime.adapters import RemovedNodes
from quantline.runtime.protocol import Loadable
from quantline.signature import Feed
from quantline.targets.support import ALLOWS_FLOAT_KEY
from quantline.verify.layer_errors import node_results
from quantline.workflow.interface import dump_layers, remove_interface_nodes
from quantline.workflow.prepare import Prepared
from quantline.workflow.request import Request


def plain_model(request: Request) -> Path:
    """Return the file of the quantized model that has the float model's inputs and outputs."""
    differs = request.config.removes_nodes or request.config.model_parameters.layer_out_dump
    return request.files.with_port_nodes if differs else request.files.quantized


def written_files(request: Request) -> list[Path]:
    files = request.files
    steps = [files.input_steps, files.output_steps] * request.config.removes_nodes
    return list(dict.fromkeys([files.plan, files.quantized, *steps, plain_model(request)]))


def write_model(
    request: Request, prepared: Prepared, graph: QuantizedGraph, exported: Exported
) -> list[str]:
    """Save `exported` with the inputs and outputs that the config asks for. Return warnings."""
    config, files, warnings = request.config, request.files, list[str]()
    is_plain = plain_model(request) == files.quantized
    models = {} if is_plain else {files.with_port_nodes: exported.model.clone()}
    if config.removes_nodes:
        removed, warnings = remove_interface_nodes(request, prepared.model, graph, exported)
        models |= {files.input_steps: removed.input_steps, files.output_steps: removed.output_steps}
    if config.model_parameters.layer_out_dump:
        results, layers = node_results(prepared.model, graph.plan), find_layers(prepared.model)
        names = [results.get(name, name_of(layer.output)) for name, layer in layers.items()]
        shapes = prepared.workload.shapes
        dump_layers(exported, {name: len(shapes[name]) for name in names if name in shapes})
    stamp(exported.model)
    if request.target.one_type_per_node and _allows_float(request):
        exported.model.metadata_props[ALLOWS_FLOAT_KEY] = "true"
    if not is_large(exported.model):
        onnx.checker.check_model(b"".join(file_pieces(exported.model)))
    request.runtime.open(exported.model, "the quantized model", is_ours=True)
    files.remove_report()
    for path in (files.input_steps, files.output_steps, files.with_port_nodes):
        path.unlink(missing_ok=True)
    for path, model in (models | {files.quantized: exported.model}).items():
        save_model(model, path)
    write_atomically(files.plan, graph.plan.model_dump_json(indent=1))
    return warnings


def _allows_float(request: Request) -> bool:
    rules = request.overrides.rules
    return not request.target.integer_only or any(r.computes_in != "integers" for r in rules)


def float_reference(request: Request) -> Candidate:
    """The user's model with its input adapter. QAT pairs run unfused, as kernels could saturate."""
    path, optimize = request.files.original, not request.config.imports_qat
    return Candidate(lambda: runnable_file(path), "the float model", optimize=optimize)


def shipped_model(request: Request, prepared: Prepared) -> Candidate:
    """The written model, made to take and give what the float model does."""
    files, adapter = request.files, None
    if request.config.removes_nodes:
        graph, steps = prepared.model.graph, (files.input_steps, files.output_steps)
        inputs, outputs = (list(map(name_of, side)) for side in (graph.inputs, graph.outputs))
        adapter = RemovedNodes(request.runtime, inputs, outputs, *steps)
    has_lstms = any(is_op(node, "LSTM") for node in prepared.model.graph)

    def load() -> Loadable:
        if has_lstms and has_own_operators(model := load_model(files.quantized)):
            return as_shipped(request, model)
        return files.quantized

    return Candidate(load, is_ours=True, adapter=adapter)


def as_shipped(request: Request, model: ir.Model) -> ir.Model:
    """Return the quantized model as `compiled/` has it, with any of onnxruntime's own operators."""
    return with_own_operators(model) if request.has_own_operators else model


def shipped_feed(request: Request, prepared: Prepared) -> Feed:
    """Return one sample, as the quantized ONNX model takes it."""
    adapter, feed = shipped_model(request, prepared).adapter, prepared.workload.feed
    return adapter.to_inputs(feed) if adapter else feed
