"""The prepare stage: adds the input adapter and cleans the graph up, checking both by running."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import onnx_ir as ir

from quantline.calibrate.normalization import image_stem
from quantline.calibrate.workload import Workload, measure_workload
from quantline.data.samples import Split
from quantline.errors import QuantlineError, RuntimeRefusal
from quantline.files import shown, write_atomically
from quantline.graph.control_flow import flattened, nodes_by_id, unscoped
from quantline.graph.editing import absorbed_names, name_of
from quantline.graph.interface import fix_shapes
from quantline.graph.io import (
    as_if_loaded,
    data_file,
    load_model,
    model_digest,
    save_model,
    serialize,
)
from quantline.graph.large import is_large
from quantline.graph.maps import forget_maps
from quantline.graph.outputs import declare_outputs
from quantline.graph.standardize import infer_shapes, opset_of, with_opset
from quantline.graph.versions import ir_version_for
from quantline.prepare.adapter import add_input_adapters
from quantline.prepare.batch import set_batch
from quantline.prepare.lowering.opset import CannotLower, lowered
from quantline.prepare.passes.constants import fold_constants
from quantline.quantize.plan import TensorPlan
from quantline.search.fast_rules import fewer_samples
from quantline.targets.schema import PER_AXIS_OPSET
from quantline.workflow.cache import Outcome
from quantline.workflow.cleanup import SAME_DB, ExpectedOutputs, cleaned_up
from quantline.workflow.preprocess import Preprocessed
from quantline.workflow.request import Context, Request
from quantline.workflow.source import Source

_JUDGEABLE_DB = 35.0  # between two runs; below it, their own noise would hide that of quantizing
_RANDOM_OPERATORS = ("Random", "Bernoulli", "Multinomial")


@dataclass(frozen=True)
class Prepared:
    """The float model that is quantized. What is costly is read or measured on first use."""

    request: Request
    data: Preprocessed
    path: Path  # the optimized model's file, or one at a later opset with more operators fused
    load: Callable[[], ir.Model]  # a cached run sees the same graph as a fresh one
    absorbed: Mapping[str, Sequence[str]]  # for each fused node, the names of its parts
    is_random: bool  # so much that its outputs cannot be compared
    qat_tensors: Mapping[str, TensorPlan]
    qat_weights: Mapping[str, list[float]]  # each layer's scales

    @cached_property
    def model(self) -> ir.Model:
        """For integers it is flat, so that the nodes in bodies are quantized like any others."""
        return flattened(self.load()) if self.request.config.is_integer else self.load()

    @cached_property
    def workload(self) -> Workload:
        return measure_workload(self.request.runtime, self.model, self.data.samples.fit)

    @property
    def effort(self) -> str:
        """A saved plan brings its own. For a random model, no trial could tell plans apart."""
        if plan := self.request.saved_plan:
            return plan.effort
        return "fast" if self.is_random else self.request.config.quantization_parameters.effort

    @cached_property
    def samples(self) -> Split:
        """Those that the effort can afford."""
        split = self.data.samples
        return fewer_samples(split, self.workload.total) if self.effort == "fast" else split


class _Record(Outcome):
    absorbed: dict[str, list[str]]
    is_random: bool
    is_fused: bool  # beyond the opset of the files
    qat_tensors: dict[str, TensorPlan]
    qat_weights: dict[str, list[float]]


def prepare(context: Context, request: Request, data: Preprocessed) -> tuple[Prepared, Outcome]:
    files, config = request.files, request.config
    reads = (
        model_digest(config.model_parameters.onnx_model),
        (data.inputs, data.others, config.input_parameters.input_values),
        (request.target.min_opset, request.target.fusion_limit, request.target.max_ir_version),
        (config.model_parameters.output_nodes, config.input_parameters.input_batch),
        (config.imports_qat, request.rearranges_channels, _integer_operators(request)),
        (request.target.runs_in_onnxruntime, request.reaches_all_layers),
    )
    writes, made = (files.original, files.optimized, files.fused, files.stem), list[ir.Model]()

    def compute() -> _Record:
        model, record = _prepare(request, data)
        if not is_large(model):  # that one is mapped from its file
            made.append(as_if_loaded(model))
        return record

    done = context.cache.run("prepare", reads, writes, _Record, compute)
    path = files.fused if done.is_fused else files.optimized

    def load() -> ir.Model:
        return made.pop() if made else load_model(path)

    if done.cached:
        request.source()  # frees it
    qat = done.qat_tensors, done.qat_weights
    return Prepared(request, data, path, load, done.absorbed, done.is_random, *qat), done


def _prepare(request: Request, data: Preprocessed) -> tuple[ir.Model, _Record]:
    config, files = request.config, request.files
    label, source = shown(config.model_parameters.onnx_model), request.source()
    expected = ExpectedOutputs(request.runtime, source.runnable, label, data.samples.fit)
    notes = [*source.warnings, *_without_maps(request, source)]
    original, adapted_inputs = _adapted(request, data, source.model, expected)
    if config.input_parameters.input_batch > 1:
        _require_batch(request, original, expected)
    qat_tensors = {
        adapted_inputs.get(name, name): TensorPlan.model_validate(asdict(grid))
        for name, grid in (source.qat.tensors if source.qat else {}).items()
    }
    optimized, agreement, warnings = cleaned_up(
        original,
        request.target.fusion_limit,
        expected,
        qat_tensors,
        request.rearranges_channels,
        _integer_operators(request),
        request.reaches_all_layers,
    )
    if agreement < SAME_DB and source.wholes:
        raise QuantlineError(
            f"{label} gives other outputs with standard operators in place of onnxruntime's fused "
            "ones. Give the model from before onnxruntime's optimizer."
        )
    if agreement < SAME_DB:
        raise QuantlineError(
            f"{label} gives other outputs at opset {opset_of(original)}. "
            "Export it again with that opset or a later one."
        )
    if expected.is_random:
        nodes = (n for n in original.graph.all_nodes() if n.op_type.startswith(_RANDOM_OPERATORS))
        where = "".join(f", first in {node.name}" for node in islice(nodes, 1))
        warnings.append(
            f"The model draws random numbers{where}: two runs agree to "
            f"{expected.repeat_db:.0f} dB. So its preparation could not be checked, and the "
            "report's errors include that noise."
        )
    files.remove_report()
    if source.with_pairs:  # the result has to match what was trained, rounding and all
        original, _ = _adapted(request, data, source.with_pairs, expected)
    original = within_caps(request, original)
    save_model(original, files.original)
    save_model(within_caps(request, optimized), files.optimized)
    data_file(files.fused).unlink(missing_ok=True)
    if is_fused := opset_of(optimized) > request.target.min_opset:
        save_model(optimized, files.fused)
    else:
        write_atomically(files.fused, b"")
    stem = image_stem(original)
    write_atomically(files.stem, serialize(stem) if stem else b"")
    checked = "unchecked" if expected.is_random else f"match to {agreement:.0f} dB"
    node_count = sum(1 for _ in optimized.graph.all_nodes())
    return optimized, _Record(
        summary=f"{source.node_count} nodes to {node_count}; outputs {checked}",
        warnings=[*notes, *warnings],
        absorbed={
            i: names for i, n in nodes_by_id(optimized.graph) if (names := _known_as(n, source))
        },
        is_random=expected.repeat_db < _JUDGEABLE_DB,
        is_fused=is_fused,
        qat_tensors=qat_tensors,
        qat_weights=source.qat.weight_scales(optimized) if source.qat else {},
    )


def _without_maps(request: Request, source: Source) -> list[str]:
    if request.target.runs_in_onnxruntime:
        return []
    return [
        f"The output {name!r} is a list of maps, which only onnxruntime can give. For "
        f"{request.target.name} it is a tensor, with a column for each class in sorted order."
        for name in forget_maps(source.model)
    ]


def _known_as(node: ir.Node, source: Source) -> list[str]:
    """Return the names of the nodes that this one took in, and of those that it is a part of."""
    names = list(map(unscoped, absorbed_names(node)))
    wholes = (source.wholes.get(name) for name in (name_of(node), *names))
    return list(dict.fromkeys([*names, *filter(None, wholes)]))


def within_caps(request: Request, model: ir.Model) -> ir.Model:
    """Return a copy at the opset that the files have. Raise if a node has no form there."""
    config, target = request.config, request.target
    key = next(filter(config.value, ("max_opset", "max_ir_version")), "target")
    remedy = "Raise the cap, cut the node off with output_nodes, or export the model without it."
    try:
        model = lowered(model, target.min_opset)
    except CannotLower as error:
        raise QuantlineError(config.about(key, f"{error} {remedy}")) from error
    for node in model.graph.all_nodes() if target.max_ir_version else ():
        needed = ir_version_for(model.opset_imports[node.domain], node.domain)
        if needed > (target.max_ir_version or needed):
            message = f"the node {node.name} ({node.op_type}) needs IR version {needed}. {remedy}"
            raise QuantlineError(config.about("max_ir_version", message))
    return model


def _integer_operators(request: Request) -> list[str] | None:
    return list(request.target.operators) if request.target.integer_only else None


def _adapted(
    request: Request, data: Preprocessed, model: ir.Model, expected: ExpectedOutputs
) -> tuple[ir.Model, dict[str, str]]:
    """Give the model its configured inputs. Also return the tensor that stands for each old one."""
    fix_shapes(model, [*data.inputs, *data.others])
    model = with_opset(within_caps(request, model), max(request.target.min_opset, PER_AXIS_OPSET))
    if (batch := request.config.input_parameters.input_batch) > 1:
        fold_constants(model)
        set_batch(model, batch)
    adapted_inputs = add_input_adapters(model, data.inputs)
    infer_shapes(model)
    declare_outputs(model, expected.last_step)
    return model, adapted_inputs


def _require_batch(request: Request, model: ir.Model, expected: ExpectedOutputs) -> None:
    with suppress(RuntimeRefusal):
        if expected.agreement(model) >= SAME_DB:
            return
    message = (
        "the model does not give each sample's own outputs along the first axis of a batch. "
        "Export it with this batch size, and put that in input_shape instead."
    )
    raise QuantlineError(request.config.about("input_batch", message))
