"""prepare: the float models with the input adapter, checked against the user's own file."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import islice

import onnx_ir as ir

from quantline.data.samples import Sample, joined
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.graph.editing import absorbed_names, name_of
from quantline.graph.interface import fix_shapes
from quantline.graph.io import model_digest, runnable, save_model
from quantline.graph.outputs import declare_outputs
from quantline.graph.standardize import infer_shapes, opset_of, with_opset
from quantline.metrics.outputs import is_numeric
from quantline.metrics.signal import LIMIT_DB
from quantline.metrics.slices import OutputError
from quantline.parallel import CORES
from quantline.prepare.adapter import add_input_adapters
from quantline.prepare.batch import set_batch
from quantline.prepare.passes.constants import fold_constants
from quantline.prepare.simplify import simplified
from quantline.quantize.plan import TensorPlan
from quantline.runtime.onnxruntime import RuntimeRefusal, Session
from quantline.signature import Array
from quantline.workflow.cache import Outcome
from quantline.workflow.request import Job
from quantline.workflow.source import load_source

_LOG = logging.getLogger(__name__)
_SAME_DB = 60.0  # folding reorders float32 sums, which costs far less than this
_JUDGEABLE_DB = 35.0  # of two runs; below it, their own noise would hide that of quantizing
_DRAWING = ("Random", "Bernoulli", "Multinomial")
_CHECK_SAMPLES = 2


class Prepared(Outcome):
    absorbed: dict[str, list[str]]
    is_random: bool
    loaded_tensors: dict[str, TensorPlan]
    loaded_weights: dict[str, list[float]]


def prepare(job: Job) -> Outcome:
    files, config = job.files, job.config
    reads = (
        model_digest(config.model_parameters.onnx_model),
        job.inputs,
        (job.target.min_opset, job.target.max_opset),
        (config.model_parameters.output_nodes, config.input_parameters.input_batch),
        config.calibration_parameters.calibration_type == "load",
    )
    writes = (files.original, files.optimized)
    outcome = job.cache.run("prepare", reads, writes, Prepared, lambda: _prepare(job))
    job.absorbed, job.is_random = outcome.absorbed, outcome.is_random
    if job.is_random:  # no trial could tell one plan from another
        job.config = job.config.but(effort="fast")
    job.loaded_tensors, job.loaded_weights = outcome.loaded_tensors, outcome.loaded_weights
    return outcome


def _prepare(job: Job) -> Prepared:
    path, batch = job.config.model_parameters.onnx_model, job.config.input_parameters.input_batch
    source = load_source(job.config)
    samples = job.samples.fit[:_CHECK_SAMPLES]
    oracle = _Oracle(Session(source.runnable, shown(path), threads=CORES), samples)
    original, trained_inputs = _adapted(job, source.model, oracle)
    if batch > 1:
        _require_batch(job, original, oracle)
    grids = source.trained.tensors if source.trained else {}
    loaded = {
        trained_inputs.get(name, name): TensorPlan.model_validate(asdict(grid))
        for name, grid in grids.items()
    }

    warnings = []
    if oracle.is_random:
        drawing = (n.name for n in original.graph.all_nodes() if n.op_type.startswith(_DRAWING))
        where = "".join(f", first in {name}" for name in islice(drawing, 1))
        warnings.append(
            f"The model draws random numbers{where}: two runs agree to {oracle.repeat_db:.0f} dB. "
            "So its preparation could not be checked, and the report's errors include that noise."
        )
    try:
        optimized = simplified(original, job.target.max_opset, keep=loaded)
        agreement = oracle.agreement(optimized)
    except Exception:  # no clean-up is worth a failed conversion
        _LOG.exception("Clean-up failed")
        agreement = -LIMIT_DB
    if agreement < _SAME_DB:
        warnings.append("Graph clean-up failed or changed the outputs, and was skipped.")
        optimized, agreement = original, oracle.agreement(original)
    if agreement < _SAME_DB:
        raise QuantlineError(
            f"{shown(path)} gives other outputs at opset {opset_of(original)}. "
            "Export it again with that opset or a later one."
        )
    job.files.remove_report()
    if source.with_pairs:  # the result has to match what was trained, rounding and all
        original, _ = _adapted(job, source.with_pairs, oracle)
    save_model(original, job.files.original)
    save_model(optimized, job.files.optimized)
    checked = "unchecked" if oracle.is_random else f"match to {agreement:.0f} dB"
    return Prepared(
        summary=f"{source.node_count} nodes to {len(optimized.graph)}; outputs {checked}",
        warnings=warnings,
        absorbed={name_of(n): names for n in optimized.graph if (names := absorbed_names(n))},
        is_random=oracle.repeat_db < _JUDGEABLE_DB,
        loaded_tensors=loaded,
        loaded_weights=source.trained.weight_scales(optimized) if source.trained else {},
    )


def _adapted(job: Job, model: ir.Model, oracle: "_Oracle") -> tuple[ir.Model, dict[str, str]]:
    """The model with the configured inputs, and the tensors that hold their trained form."""
    fix_shapes(model, job.inputs)
    model = with_opset(model, job.target.min_opset)
    if (batch := job.config.input_parameters.input_batch) > 1:
        fold_constants(model)
        set_batch(model, batch)
    trained_inputs = add_input_adapters(model, job.inputs)
    infer_shapes(model)
    declare_outputs(model, oracle.expected[0])
    return model, trained_inputs


def _require_batch(job: Job, model: ir.Model, oracle: "_Oracle") -> None:
    with suppress(RuntimeRefusal):
        if oracle.agreement(model) >= _SAME_DB:
            return
    message = (
        "the model does not give each sample's own outputs along the first axis of a batch. "
        "Export it with this batch size, and put that in input_shape instead."
    )
    raise QuantlineError(job.config.about("input_batch", message))


class _Oracle:
    """The outputs of the user's file, fed samples that numpy normalized."""

    def __init__(self, session: Session, samples: Sequence[Sample]) -> None:
        self.samples = samples
        self.expected = [self._run_parts(session, sample) for sample in samples]
        if not any(map(is_numeric, self.expected[0].values())):
            raise QuantlineError(
                f"{session.label} has no numeric tensor among its outputs, so nothing could be "
                "verified. Export it with its scores as a plain tensor."
            )
        self.repeat_db = self._worst([self._run_parts(session, samples[0])])
        self.is_random = self.repeat_db < _SAME_DB

    @staticmethod
    def _run_parts(session: Session, sample: Sample) -> dict[str, Array]:
        return joined([session.run(feed) for feed in sample.original_feeds()])

    def agreement(self, model: ir.Model) -> float:
        session = Session(runnable(model), "the prepared model", threads=CORES)
        actual = [session.run(sample.feed()) for sample in self.samples]
        return LIMIT_DB if self.is_random else self._worst(actual)

    def _worst(self, actual: Sequence[dict[str, Array]]) -> float:
        errors = [
            OutputError(name) for name, value in self.expected[0].items() if is_numeric(value)
        ]
        for error in errors:
            for expected, got in zip(self.expected, actual, strict=False):
                error.add(expected[error.name], got[error.name])
        return min(error.worst().energy.sqnr_db for error in errors)
