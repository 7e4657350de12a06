"""quantize: the plan, and the model that it describes."""

from collections import Counter

import onnx

from quantline.calibrate.storage import load_statistics
from quantline.files import file_digest, write_atomically
from quantline.graph.io import serialize
from quantline.graph.layers import find_layers
from quantline.quantize.emit import emit
from quantline.quantize.planner import make_plan
from quantline.quantize.weights import round_layers
from quantline.stages.cache import Outcome
from quantline.stages.job import Job


class Quantized(Outcome):
    integer_tensors: dict[str, str]
    integer_weights: dict[str, str]


def quantize(job: Job) -> Outcome:
    files = job.files
    reads = (
        [file_digest(path) for path in (files.optimized, files.statistics)],
        job.target.model_dump(),
        job.choices.model_dump(),
    )
    writes = (files.plan, files.quantized)
    outcome = job.cache.run("quantize", reads, writes, Quantized, lambda: _quantize(job))
    job.integer_tensors, job.integer_weights = outcome.integer_tensors, outcome.integer_weights
    return outcome


def _quantize(job: Job) -> Quantized:
    statistics = load_statistics(job.files.statistics)
    plan = make_plan(job.model, statistics, job.target, job.choices)
    emitted = emit(job.model, plan, round_layers(find_layers(job.model), plan, statistics))
    content = serialize(emitted.model)
    onnx.checker.check_model(content)

    job.files.report.unlink(missing_ok=True)  # it describes the model that is being replaced
    write_atomically(job.files.quantized, content)
    write_atomically(job.files.plan, plan.model_dump_json(indent=1))
    counts = Counter(node.precision for node in plan.nodes.values())
    nodes = ", ".join(f"{count} {precision}" for precision, count in counts.most_common())
    return Quantized(
        summary=f"nodes: {nodes}; {plan.choices.range_method} ranges",
        integer_tensors=emitted.integer_tensors,
        integer_weights=emitted.integer_weights,
    )
