"""Loads the user's model: in standard operators and float32, and cut where the config says."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from quantline.config.overrides import Overrides
from quantline.config.schema import Config
from quantline.errors import QuantlineError, did_you_mean
from quantline.files import shown
from quantline.graph.editing import name_of
from quantline.graph.fixed_inputs import fold_inputs
from quantline.graph.interface import declared_inputs, quantized_node, require_float32
from quantline.graph.io import load_model, runnable
from quantline.graph.outputs import cut_at
from quantline.graph.retype import widen_float16
from quantline.graph.selection import matches
from quantline.graph.standardize import as_runnable, standardize
from quantline.prepare.qat_import import QatScales, import_qat
from quantline.prepare.unfusing.rewrite import require_plain_layout, unfuse
from quantline.signature import Detached, InputSpec


class BadInputValue(QuantlineError):
    """A fault of the key `input_values`, which shows only once the model is loaded."""


@dataclass(frozen=True)
class Source:
    model: ir.Model  # standardized
    inputs: Sequence[InputSpec]  # as declared, with those that `input_values` has folded in
    runnable: Path | bytes | Detached  # the user's own file wherever that will do
    node_count: int
    node_names: frozenset[str]
    operators: frozenset[str]
    tensor_names: frozenset[str]
    qat: QatScales | None
    with_pairs: ir.Model | None  # as it was trained, under `calibration_type: load`
    wholes: Mapping[str, str]  # for each part of one of onnxruntime's fused nodes, that node's name
    warnings: Sequence[str]


def load_source(config: Config) -> Source:
    settings, path = config.model_parameters, config.model_parameters.onnx_model
    model = load_model(path)
    if config.imports_qat and not quantized_node(model):
        raise QuantlineError(
            f"{shown(path)} has no Q/DQ pairs whose scales calibration_type: load could keep. "
            "Give the model that quantization-aware training exported, or remove that key."
        )
    require_plain_layout(model, path)
    content, node_count = as_runnable(model, path), sum(1 for _ in model.graph.all_nodes())
    standardize(model)
    nodes, order = list(model.graph.all_nodes()), list(map(name_of, model.graph.inputs))
    keys = config.input_parameters  # what converts the inputs does so in float32
    try:
        folded = fold_inputs(model, keys.input_values)
    except QuantlineError as error:
        raise BadInputValue(config.about("input_values", str(error))) from error
    adapts = keys.has_images or any((keys.mean_value, keys.scale_value, keys.std_value))
    is_half = widen_float16(model, keep_interface=not adapts)
    tensors = frozenset(name_of(value) for node in model.graph for value in node.outputs)
    cuts = [
        name for name in settings.output_nodes if name in {*tensors, *map(name_of, model.graph)}
    ]
    if cuts:
        cut_at(model, cuts)
    if (
        cuts or is_half or folded
    ):  # still fused, so that onnxruntime's own operators check their formulas
        content = runnable(model)
    unfused = unfuse(model)
    model = unfused.model
    nodes += model.graph.all_nodes()
    with_pairs = model.clone() if config.imports_qat else None
    qat = import_qat(model) if config.imports_qat else None
    require_float32(model, path)
    return Source(
        model,
        sorted([*declared_inputs(model, path), *folded], key=lambda spec: order.index(spec.name)),
        runnable(model) if qat else content,
        node_count,
        frozenset(map(name_of, nodes)),
        frozenset(node.op_type for node in nodes),
        tensors,
        qat,
        with_pairs,
        unfused.wholes,
        unfused.warnings,
    )


def unknown_names(source: Source, config: Config, overrides: Overrides) -> Iterator[str]:
    """Yield a problem for each name in the config that the model does not have."""
    nodes = source.node_names | source.tensor_names
    for rule in overrides.rules:
        known = source.operators if rule.is_operator else source.node_names | source.operators
        for name in (*rule.starts, *rule.names):
            if not (matches(name, known) or name in nodes or onnx.defs.has(name)):
                kind = "operator type" if rule.is_operator else "node or operator type"
                hint = did_you_mean(name, known, 3) or " Use a name from the model, or a glob."
                yield config.about(rule.key, f"{name!r} matches no {kind}.{hint}")
    for key, otherwise in (
        ("output_nodes", " Use the name of a node, or of its result."),
        ("remove_node_name", " Use a name from the model, or remove_node_type."),
    ):
        for name in getattr(config.model_parameters, key):
            is_ours = key == "remove_node_name" and name.lower().endswith("quantizelinear")
            if name not in nodes and not is_ours:
                hint = did_you_mean(name, source.node_names, 3) or otherwise
                yield config.about(key, f"{name!r} matches no node.{hint}")
