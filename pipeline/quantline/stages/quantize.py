"""quantize: finds or replays the choices, then writes the plan and the model."""

from collections import Counter
from contextlib import suppress

import onnx

from quantline.calibrate.storage import load_statistics
from quantline.errors import QuantlineError
from quantline.files import digest, file_digest, shown, write_atomically
from quantline.graph.io import serialize
from quantline.quantize.plan import Choices, Step
from quantline.runtime.host import cpu_name
from quantline.stages.cache import Outcome, code_digest
from quantline.stages.choices import brief_for, effort_of, graph_digest, read_plan
from quantline.stages.job import Job
from quantline.tune.effort import EFFORTS
from quantline.tune.search import search
from quantline.tune.structure import apply_structural_rules
from quantline.tune.trials import Trials
from quantline.tune.workshop import Workshop


class Quantized(Outcome):
    integer_tensors: dict[str, str]
    integer_weights: dict[str, str]


def quantize(job: Job) -> Outcome:
    files, settings = job.files, job.config.quantization_parameters
    searches = settings.effort != "fast" and not settings.plan
    reads = digest(
        code_digest(),
        [file_digest(path) for path in (files.optimized, files.statistics)],
        [sample.digest for sample in job.samples.fit],
        [sample.digest for sample in job.samples.choose] if searches else None,
        (settings.effort, brief_for(job.config), cpu_name()) if searches else settings.plan,
        job.target.model_dump(),
        job.choices.model_dump(),
    )
    writes = (files.plan, files.quantized)
    outcome = job.cache.run("quantize", reads, writes, Quantized, lambda: _quantize(job, reads))
    job.integer_tensors, job.integer_weights = outcome.integer_tensors, outcome.integer_weights
    return outcome


def _quantize(job: Job, reads: str) -> Quantized:
    files = job.files
    statistics = load_statistics(files.statistics)
    workshop = Workshop(job.model, statistics, job.target, job.samples.fit, job.progress)
    choices, steps, how = _decide(job, workshop, reads)
    plan, emitted = workshop.build(choices)
    plan = plan.model_copy(
        update={
            "graph": graph_digest(job.model),
            "job": reads,
            "steps": steps,
            "effort": effort_of(job.config),
        }
    )
    content = serialize(emitted.model)
    onnx.checker.check_model(content)

    files.report.unlink(missing_ok=True)  # it describes the model that is being replaced
    write_atomically(files.quantized, content)
    write_atomically(files.plan, plan.model_dump_json(indent=1))
    counts = Counter(plan.nodes[name].precision for name in workshop.layers)
    layers = ", ".join(f"{count} {precision}" for precision, count in counts.most_common())
    return Quantized(
        summary=f"layers: {layers or 'none'}; {how}",
        integer_tensors=emitted.integer_tensors,
        integer_weights=emitted.integer_weights,
    )


def _decide(job: Job, workshop: Workshop, reads: str) -> tuple[Choices, list[Step], str]:
    settings = job.config.quantization_parameters
    if settings.plan:
        return job.choices, read_plan(settings.plan).steps, f"replayed {shown(settings.plan)}"
    if settings.effort == "fast":
        return apply_structural_rules(workshop, job.choices, job.workload), [], "no search"
    # Timings differ from run to run, so the same job replays its plan instead of searching again.
    with suppress(QuantlineError):
        if (earlier := read_plan(job.files.plan)).job == reads:
            return earlier.choices, earlier.steps, f"replayed {shown(job.files.plan)}"
    trials = Trials(workshop, job.samples, job.workload, EFFORTS[settings.effort])
    choices = search(trials, job.choices, brief_for(job.config))
    return (
        choices,
        trials.steps,
        f"kept {sum(s.kept for s in trials.steps[1:])} of {len(trials.steps) - 1} ideas",
    )
