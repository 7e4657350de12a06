"""Brings any exporter's output to one form, without changing what it computes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx.shape_inference import InferenceError
from onnx_ir.passes import common as passes

from quantline.errors import QuantlineError
from quantline.graph.editing import attribute, is_op, name_of
from quantline.graph.io import runnable
from quantline.graph.large import is_large, put_back, without_weights
from quantline.signature import Detached

_MIN_IR_VERSION = 7  # initializers need not be inputs, and opset 13 is allowed


def standardize(model: ir.Model) -> None:
    """Inline functions, make constants initializers, and give every node a name of its own."""
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)
    inline_functions(model)
    model.graph.sort()
    name_nodes(model)
    passes.RemoveInitializersFromInputsPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.RemoveUnusedNodesPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)


def inline_functions(model: ir.Model) -> None:
    if model.functions:
        passes.InlinePass()(model)
        name_nodes(model)
        passes.NameFixPass()(model)  # the inliner overlooks the names inside subgraphs
        passes.RemoveUnusedOpsetsPass()(model)


def name_nodes(model: ir.Model) -> None:
    """Keep the first use of each name; call the others after their operator and position."""
    given = {name_of(node) for node in model.graph.all_nodes()}
    seen = {""}
    for position, node in enumerate(model.graph.all_nodes()):
        if name_of(node) in seen:
            name = f"{node.name or node.op_type}_{position}"
            while name in given or name in seen:
                name += "_"
            node.name = name
        seen.add(name_of(node))


def as_runnable(model: ir.Model, path: Path) -> Path | bytes | Detached:
    """Return the file, or a copy if it is large or repeats names, which onnxruntime refuses."""
    names = [node.name for node in model.graph.all_nodes() if node.name]
    if len(set(names)) == len(names) and not is_large(model):
        return path
    renamed = model.clone()
    name_nodes(renamed)
    return runnable(renamed)


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


def with_opset(model: ir.Model, lowest: int) -> ir.Model:
    """Return the model at opset `lowest` or above."""
    if opset_of(model) >= lowest:
        return model
    for node in model.graph.all_nodes():
        if is_op(node, "Pad") and attribute(node, "mode", "constant") != "constant":
            node.attributes.pop("value", None)  # unused, and onnx's converter would keep it
    try:
        with without_weights(model) as weights:
            proto = onnx.version_converter.convert_version(ir.to_proto(model), lowest)
    except (RuntimeError, onnx.version_converter.ConvertError, InferenceError) as error:
        raise QuantlineError(
            f"The model's opset {opset_of(model)} could not be raised to {lowest}: {error}. "
            f"Export it again with opset {lowest} or later."
        ) from error
    raised = ir.from_proto(proto)
    put_back(raised, weights)
    raised.metadata_props.update(model.metadata_props)
    needed = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    raised.ir_version = max(raised.ir_version, needed)
    standardize(raised)
    return raised


def infer_shapes(model: ir.Model) -> None:
    with _distinct_names_in_bodies(model):
        passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)


@contextmanager
def _distinct_names_in_bodies(model: ir.Model) -> Iterator[None]:
    """onnx remembers the values of shapes by name, and would give one branch those of the other."""
    names = {
        value: value.name
        for body in model.graph.subgraphs()
        for value in (*body.inputs, *body.initializers.values(), *_results(body))
    }
    for number, value in enumerate(names):
        value.name = f"{value.name}\n{number}"
    try:
        yield
    finally:
        for value, name in names.items():
            value.name = name


def _results(graph: ir.Graph) -> Iterator[ir.Value]:
    return (value for node in graph for value in node.outputs if value.name)
