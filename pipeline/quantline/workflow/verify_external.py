"""The verify stage for another tool's model: recovers what that tool did, for the same verifier."""

from dataclasses import replace

from quantline import io_quant
from quantline.calibrate.workload import measure_workload
from quantline.errors import QuantlineError
from quantline.files import shown
from quantline.graph.editing import name_of
from quantline.graph.fixed_inputs import fold_inputs
from quantline.graph.interface import fix_shapes, quantized_node
from quantline.graph.io import load_model, runnable
from quantline.graph.standardize import as_runnable, infer_shapes, standardize
from quantline.metrics.evaluator import Candidate, Evaluator
from quantline.prepare.passes.constants import fold_constants
from quantline.runtime.adapters import QuantizedPorts
from quantline.verify.findings import with_sample_finding
from quantline.verify.model_pair import ModelPair
from quantline.verify.recovered_plan import recover_plan
from quantline.verify.recovered_weights import recover_weights
from quantline.verify.results import DeviceCheck, Measurements
from quantline.verify.verifier import Verifier
from quantline.workflow.cache import Outcome
from quantline.workflow.device import in_own_runtime, named_in
from quantline.workflow.preprocess import Preprocessed
from quantline.workflow.request import Context, Request
from quantline.workflow.task import TaskFinder
from quantline.workflow.work import work_of

_ATTRIBUTION_MACS = 6e11  # there is no search, so tracing the error may take that time


def verify_external(
    context: Context, request: Request, finder: TaskFinder
) -> tuple[Measurements, Outcome]:
    data = finder.data
    try:
        pair, refusal = _model_pair(context, request, data)
        pair = replace(pair, decisions=finder.task.for_calibration_samples)
        verifier = Verifier(pair, request.config, request.target, pair.evaluator.reference, refusal)
        measured, examination = verifier.measure(_ATTRIBUTION_MACS)
    except io_quant.ModelError as error:
        raise QuantlineError(str(error)) from error
    measured = verifier.explain(measured, examination, None)
    outcome = Outcome(summary=f"{len(pair.samples.report)} samples in {measured.latency.runtime}")
    if pair.expects_integers and not examination.node_errors:
        outcome.warnings.append(
            "The models share no tensor names or weights, so no error was traced to a node."
        )
    return with_sample_finding(measured, data.sample_notes), outcome


def _model_pair(
    context: Context, request: Request, data: Preprocessed
) -> tuple[ModelPair, DeviceCheck | None]:
    path, float_path = request.files.quantized, request.config.model_parameters.onnx_model
    samples = replace(data.samples, fit=(), choose=(), report=data.samples.all(), held_out=False)
    quantized, source = load_model(path), request.source()
    content, is_quantized = as_runnable(quantized, path), quantized_node(quantized) is not None
    request.runtime.open(content, shown(path))  # so that a bad file is refused in plain words
    standardize(quantized)
    values, taken = (
        request.config.input_parameters.input_values,
        map(name_of, quantized.graph.inputs),
    )
    if fold_inputs(quantized, {name: values[name] for name in taken if name in values}):
        content = runnable(quantized)
    # Only constants are folded: fusing would remove tensors that the other tool rounded.
    model = source.model
    fix_shapes(model, [*data.inputs, *request.ports.others])
    fold_constants(model)
    infer_shapes(model)
    inputs, outputs = (
        list(map(name_of, side)) for side in (model.graph.inputs, model.graph.outputs)
    )
    interface = io_quant.read(path)
    interface.inputs[:] = [port for port in interface.inputs if port.name not in values]
    ports = QuantizedPorts(path, inputs, outputs, interface)
    workload = measure_workload(request.runtime, model, samples.report)
    weights = recover_weights(model, quantized)
    plan, integer_tensors = recover_plan(model, quantized, weights, request.target)
    integer_nodes = plan.integer_nodes
    shipped = Candidate(lambda: content, shown(path), adapter=ports)
    shipped, refusal = in_own_runtime(request, shipped, model, workload.feed)
    if shipped.runtime:
        integer_nodes &= named_in(shipped.runtime.integer_kernels(content, shown(path)), model)
    elif request.target.runs_in_onnxruntime:
        kernels = request.runtime.integer_kernels(quantized, shown(path))
        stored = {name: name_of(weight.integers) for name, weight in weights.items()}
        integer_nodes = {
            n for n in integer_nodes if not kernels.isdisjoint((n, f"{n}_quant", stored.get(n)))
        }
    fed = ports.to_inputs(workload.feed)
    same_feed = all(n in fed and fed[n].dtype == array.dtype for n, array in workload.feed.items())
    every_node = set(map(name_of, quantized.graph.all_nodes()))
    reference = Candidate(lambda: source.runnable, shown(float_path))
    return ModelPair(
        evaluator=Evaluator(request.runtime, reference, context.progress),
        shipped=shipped,
        path=path,
        float_path=float_path,
        expects_integers=is_quantized,
        inputs=data.inputs,
        samples=samples,
        workload=workload,
        float_model=model,
        plan=plan,
        weights=weights,
        integer_nodes=integer_nodes,
        work=work_of(request, quantized, fed, integer_nodes if shipped.runtime else every_node),
        load_quantized=(lambda: quantized) if same_feed else None,
        integer_tensors=integer_tensors,
    ), refusal
