"""verify, for a model that another tool quantized."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from quantline import io_quant
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.graph.editing import name_of
from quantline.graph.interface import fix_shapes, quantized_node
from quantline.graph.io import load_model, runnable
from quantline.graph.standardize import as_runnable, infer_shapes, standardize
from quantline.prepare.passes.constants import fold_constants
from quantline.quantize.plan import INTEGER_PRECISIONS, Plan
from quantline.runtime.host import saturates
from quantline.runtime.kernels import integer_kernel_names
from quantline.runtime.onnxruntime import Session
from quantline.signature import Array, Detached, Feed
from quantline.verify.findings import Case, find
from quantline.verify.model_pair import ModelPair
from quantline.verify.nodes import examine
from quantline.verify.recovered_plan import recover_plan
from quantline.verify.recovered_weights import recover_weights
from quantline.workflow.cache import Outcome
from quantline.workflow.measure import compared, few_samples, measurements, timed, worst_db
from quantline.workflow.request import Job
from quantline.workflow.source import load_source

_BLAME_BUDGET = 6e11


class _Adapted:
    """Takes and gives the float model's tensors, whatever the quantized one's names and types."""

    def __init__(self, session: Session, path: Path, float_session: Session) -> None:
        self.session, interface = session, io_quant.read(path)
        self.inputs = _paired(float_session.input_names, interface.inputs, "input", path)
        self.outputs = _paired(float_session.output_names, interface.outputs, "output", path)

    def own_feed(self, feed: Feed) -> Feed:
        return {
            port.name: feed[name]
            if feed[name].dtype.name == port.dtype
            else port.quantize(feed[name])
            for name, port in self.inputs.items()
        }

    def run(self, feed: Feed) -> dict[str, Array]:
        results = self.session.run(self.own_feed(feed))
        return {
            name: port.dequantize(results[port.name]) if port.grids else results[port.name]
            for name, port in self.outputs.items()
        }


def _paired(
    names: list[str], ports: list[io_quant.Tensor], kind: str, path: Path
) -> dict[str, io_quant.Tensor]:
    by_name = {port.name: port for port in ports}
    if set(names) <= by_name.keys():
        return {name: by_name[name] for name in names}
    if len(names) != len(ports) or (len(names) > 1 and not by_name.keys().isdisjoint(names)):
        raise QuantlineError(
            f"{shown(path)} has the {kind}s {', '.join(by_name)}, and the float model has "
            f"{', '.join(names)}. Give the float model that it was made from."
        )
    return dict(zip(names, ports, strict=True))


def verify_foreign(job: Job) -> Outcome:
    try:
        return _verify(job)
    except io_quant.ModelError as error:
        raise QuantlineError(str(error)) from error


def _verify(job: Job) -> Outcome:
    path, float_path = job.files.quantized, job.config.model_parameters.onnx_model
    job.samples = replace(job.samples, fit=(), choose=(), report=job.samples.all(), held_out=False)
    quantized, source = load_model(path), load_source(job.config)
    content, is_quantized = as_runnable(quantized, path), quantized_node(quantized) is not None
    standardize(quantized)
    job.model = _float_model(job, source.model)
    reference = Session(source.runnable, shown(float_path))

    def candidate(threads: int | None = None, optimize: bool = True) -> _Adapted:
        return _Adapted(
            Session(content, shown(path), threads=threads, optimize=optimize), path, reference
        )

    outputs, single = compared(job, reference, candidate()), candidate(threads=1)
    float_single = Session(source.runnable, shown(float_path), threads=1)
    latency = timed(job, float_single, single.session, single.own_feed(job.workload.feed))

    weights = recover_weights(job.model, quantized)
    plan, integer_tensors = recover_plan(job.model, quantized, weights, job.target)
    # Inner tensors can be compared only if both models take the same feed.
    same_feed = single.own_feed(job.workload.feed)
    takes_same = all(
        n in same_feed and same_feed[n].dtype == a.dtype for n, a in job.workload.feed.items()
    )
    pair = ModelPair(
        job.model,
        quantized if takes_same else None,
        plan,
        integer_tensors,
        few_samples(job),
        job.workload,
        job.progress,
    )
    in_integers = _integer_nodes(
        job, plan, runnable(quantized), {n: name_of(w.integers) for n, w in weights.items()}
    )
    examination = examine(pair, weights, in_integers, {}, _BLAME_BUDGET, worst_db(outputs))
    measured = measurements(job, outputs, latency, examination, float_path)
    exact = (
        compared(job, reference, candidate(optimize=False))
        if saturates() and is_quantized
        else None
    )
    case = Case(
        pair,
        examination,
        measured,
        job.sample_notes,
        None,
        is_quantized,
        saturates(),
        worst_db(exact) if exact else None,
    )
    job.measurements = measured.model_copy(update={"findings": find(case)})
    warnings = []
    if is_quantized and not examination.node_errors:
        warnings.append(
            "The models share no tensor names or weights, so no error was traced to a node."
        )
    return Outcome(summary=f"{len(job.samples.report)} samples in onnxruntime", warnings=warnings)


def _float_model(job: Job, model: ir.Model) -> ir.Model:
    """Only constants are folded: fusing would remove tensors that the other tool rounded."""
    fix_shapes(model, job.inputs)
    fold_constants(model)
    infer_shapes(model)
    return model


def _integer_nodes(
    job: Job, plan: Plan, model: bytes | Detached, weight_names: dict[str, str]
) -> set[str]:
    planned = {name for name, node in plan.nodes.items() if node.precision in INTEGER_PRECISIONS}
    if not job.target.runs_in_onnxruntime:
        return planned
    kernels = integer_kernel_names(model, shown(job.files.quantized))
    return {
        name
        for name in planned
        if not kernels.isdisjoint((name, f"{name}_quant", weight_names.get(name)))
    }
