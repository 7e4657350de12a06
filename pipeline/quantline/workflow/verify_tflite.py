"""The verify stage for any tool's .tflite file: its outputs in LiteRT, and its operators."""

from dataclasses import replace

from quantline.calibrate.workload import measure_workload
from quantline.export.tflite.flatbuffer import read_subgraph
from quantline.export.tflite.subgraph import Operator
from quantline.files import shown
from quantline.graph.interface import fix_shapes
from quantline.graph.io import model_bytes
from quantline.metrics.evaluator import Candidate, Evaluator
from quantline.metrics.latency import Timing
from quantline.runtime.adapters import ForeignTflitePorts
from quantline.runtime.compilers.litert import describe_port, facts_of
from quantline.runtime.litert import TfliteSession
from quantline.verify.device import in_litert, measure_accuracy
from quantline.verify.findings import with_sample_finding
from quantline.verify.micro import check_micro
from quantline.verify.ports import thumbnails
from quantline.verify.results import DeviceCheck, Measurements, NodeReport, Sizes
from quantline.verify.unquantized import nearly_nothing
from quantline.verify.verifier import worst_db
from quantline.verify.work import tflite_work
from quantline.workflow.cache import Outcome
from quantline.workflow.request import Context, Request
from quantline.workflow.task import TaskFinder


def verify_tflite(
    context: Context, request: Request, finder: TaskFinder
) -> tuple[Measurements, Outcome]:
    path, float_path = request.files.quantized, request.config.model_parameters.onnx_model
    data, source, subgraph = finder.data, request.source(), read_subgraph(path)
    samples = replace(data.samples, fit=(), choose=(), report=data.samples.all(), held_out=False)
    fix_shapes(source.model, data.inputs)
    workload = measure_workload(request.runtime, source.model, samples.report)
    in_float = request.runtime.open(source.runnable, shown(float_path), threads=1)
    ports = ForeignTflitePorts(subgraph, workload.feed, in_float.run(workload.feed), path)
    session, feed = TfliteSession(path), ports.to_inputs(workload.feed)
    accuracy = measure_accuracy(
        Evaluator(request.runtime, Candidate(lambda: source.runnable), context.progress, 2),
        Candidate(lambda: path, shown(path), adapter=ports, session=lambda: session),
        source.model,
        samples,
        finder.task.for_calibration_samples,
        workload.total,
    )
    (float_ms,) = request.runtime.latencies([(in_float, workload.feed)])
    timing = Timing.of([session.milliseconds(feed) for _ in float_ms[:10]], float_ms[:10])
    facts = facts_of(subgraph)
    facts.micro = check_micro(path, feed, session.run(feed))
    float_bytes, size = model_bytes(float_path), path.stat().st_size
    work, nodes = tflite_work(subgraph), list(map(_as_node, subgraph.operators))
    measured = Measurements(
        **dict(accuracy),
        integer_mac_share=work.integer_share,
        integer_weight_share=work.weight_share(8),
        uncounted_nodes=work.uncounted,
        findings=nearly_nothing(work, nodes, None),
        float_nodes=facts.float_nodes,
        sizes=Sizes(float_bytes=float_bytes, quantized_bytes=size, ratio=size / float_bytes),
        latency=in_litert(timing.other_ms, timing.own_ms),
        violations=[],
        search=[],
        nodes=nodes,
        thumbnails=list(thumbnails(data.inputs, samples.report)),
        device_check=DeviceCheck(
            runtime="LiteRT",
            ran=True,
            accepted=True,
            file=shown(path),
            sqnr_db=worst_db(accuracy.outputs),
            size_bytes=size,
            inputs=[describe_port(subgraph, port) for port in subgraph.inputs],
            outputs=[describe_port(subgraph, port) for port in subgraph.outputs],
            tflite=facts,
        ),
    )
    outcome = Outcome(summary=f"{len(samples.report)} samples in LiteRT", warnings=ports.notes)
    return with_sample_finding(measured, data.sample_notes), outcome


def _as_node(operator: Operator) -> NodeReport:
    is_wide = any(tensor.dtype == "int16" for tensor in operator.outputs)
    grid = operator.outputs[0].grid if operator.outputs else None
    return NodeReport(
        name=operator.node,
        op_type=operator.code,
        precision="float32" if operator.is_float else "int16" if is_wide else "int8",
        reason="as the file has it",
        absorbed=[],
        macs=operator.macs,
        integer_kernel=not operator.is_float if operator.macs else None,
        cosine=None,
        sqnr_db=None,
        scale=grid.scale if grid else None,
    )
