"""Turns measurements into the verdict, the missed limits and the warnings that they call for."""

from collections.abc import Sequence

from quantline.config.schema import Config
from quantline.data.samples import MIN_FOR_HOLD_OUT
from quantline.errors import first_and_more
from quantline.metrics.figures import Evaluation, TaskFigure
from quantline.metrics.signal import (
    DEGRADED_AGREEMENT,
    DEGRADED_DB,
    GOOD_AGREEMENT,
    GOOD_DB,
    Verdict,
    verdict_for,
)
from quantline.quantize.plan import INTEGER_PRECISIONS
from quantline.verify.limits import missed_budgets, missed_limits
from quantline.verify.results import Judgement, Measurements, OutputReport

_SIMULATED = "is simulated in float32 here, so the latency says nothing about hardware that has it."
_FLOAT_FORMAT_NOTES = {
    "bf16": f"bfloat16 {_SIMULATED}",
    "bfp16": f"BFP16 {_SIMULATED} The file does not shrink.",
    "fp16": "onnxruntime's CPU kernels compute most float16 nodes in float32. Hardware that does "
    "not will be faster, and a little less accurate, than measured here.",
}


def judge(
    measured: Measurements,
    evaluation: Evaluation | None,
    config: Config,
    is_external: bool,
    is_random: bool,
    integer_only: bool = False,
    batch: int = 1,
) -> Judgement:
    """`batch` counts the user's images, tensors, sentences or sounds that make one sample."""
    task = measured.task
    verdict, reason = verdict_of(measured.outputs, task)
    if all(output.finite for output in measured.outputs if output.judged):
        if is_random:
            verdict, reason = "unverified", "the model draws random numbers, so no two runs agree"
        elif config.uses_random_data:
            verdict, reason = "unverified", "it was calibrated and measured on random data"
    verdict, reason = _as_the_target_takes_it(measured, verdict, reason)
    missed = [*missed_limits(measured, config), *missed_budgets(task, evaluation, config)]
    was_asked_for = bool(config.budgets) and not missed
    is_inaccurate = verdict_of(measured.outputs, task)[0] == verdict
    if measured.not_quantized and verdict == "good":
        reason = f"nearly nothing was quantized, which is why {reason}"
    return Judgement(
        verdict=verdict,
        verdict_reason=reason,
        missed_limits=missed,
        warnings=_cautions(measured, config, is_external, batch)
        + _doubts(measured) * (verdict == "good")
        + _remedies(verdict, config, integer_only)
        * (is_inaccurate and not is_external and not was_asked_for),
    )


def _as_the_target_takes_it(
    measured: Measurements, verdict: Verdict, reason: str
) -> tuple[Verdict, str]:
    """Lower the verdict of a file that the target refuses, in whole or in part."""
    check = measured.device_check
    if check and check.accepted is False:
        return "broken", f"{check.runtime} refuses the file"
    if verdict == "good" and check and check.left_out:
        return "degraded", f"{check.runtime} does not take {first_and_more(check.left_out)}"
    if verdict == "good" and measured.violations and not (check and check.accepted):
        return "degraded", "the model is accurate, but breaks a rule of its target"
    return verdict, reason


def verdict_of(outputs: Sequence[OutputReport], task: TaskFigure | None) -> tuple[Verdict, str]:
    """Go by the worst slice, unless more decisions are lost than chance can explain."""
    judged = [output for output in outputs if output.judged]
    if names := [output.name for output in judged if not output.finite]:
        return "broken", f"{names[-1]} holds values that are not finite"
    if not any(output.compared for output in judged):
        return "unverified", "no sample gave an output that could be compared"
    worst = min((output.worst_slice for output in judged), key=lambda s: s.sqnr_db)
    verdict = verdict_for(worst.sqnr_db)
    if task and task.judged and verdict != "broken":
        kept = f"{task.agreement:.1f}% of the {task.decisions} are kept, clearly below"
        if task.interval[1] < DEGRADED_AGREEMENT:
            return "broken", f"{kept} {DEGRADED_AGREEMENT:g}%"
        if task.interval[1] < GOOD_AGREEMENT:
            return "degraded", f"{kept} {GOOD_AGREEMENT:g}%"
    threshold = DEGRADED_DB if verdict == "broken" else GOOD_DB
    relation = "at or above" if verdict == "good" else "below"
    found = f"the worst slice, {worst.name}, has {worst.sqnr_db:.1f} dB"
    return verdict, f"{found}, {relation} {threshold:g} dB"


def _doubts(measured: Measurements) -> list[str]:
    return [
        f"A few samples carry most of the error in {output.name}, so new data may fall below "
        f"{GOOD_DB:g} dB. Add samples, or check the model with `quantline evaluate`."
        for output in measured.outputs
        if (interval := output.read_interval_db or output.sqnr_interval_db)
        and output.judged
        and interval[0] < DEGRADED_DB
    ]


def _remedies(verdict: Verdict, config: Config, integer_only: bool) -> list[str]:
    limits = config.quantization_parameters
    may_search = config.is_integer and not (limits.plan or config.imports_qat)
    if verdict not in ("degraded", "broken") or not may_search:
        return []
    if limits.effort == "fast":
        return ["effort: fast tries little recovery. Use the default effort for a better result."]
    if integer_only:
        return ["Set integer_only: false to let the most sensitive nodes compute in float."]
    if limits.min_sqnr_db is None and not config.budgets:
        return ["Set min_sqnr_db to let the search give up more size and speed for accuracy."]
    return []


def _enough_samples(config: Config, batch: int) -> str:
    needed, reading = MIN_FOR_HOLD_OUT * batch, config.preprocess_parameters
    reason = f", as the model's fixed batch makes one sample of every {batch}" * (batch > 1)
    is_limited = bool(config.reads_images or reading.tokenizer or reading.sample_rate)
    limit = f" Set `max_samples: {needed}` too." * (is_limited and reading.max_samples < needed)
    return f"Use {needed} or more{reason}.{limit}"


def _cautions(measured: Measurements, config: Config, is_external: bool, batch: int) -> list[str]:
    cautions = [
        f"{output.name} was empty, zero or not finite on every report sample, so its figures say "
        "nothing. Use samples on which the model finds something."
        for output in measured.outputs
        if not output.compared
    ]
    cautions += [f"The model breaks a rule of its target. {v}" for v in measured.violations]
    if config.uses_random_data:
        cautions.append("Random data says nothing of accuracy. Calibrate on real samples to ship.")
    elif is_external:
        cautions.append(
            "If these samples also calibrated the model, its figures may be optimistic."
        )
    elif not measured.samples.held_out:
        cautions.append(
            "There are too few samples to hold any back, so accuracy was measured on samples that "
            f"also set the ranges, and may be optimistic. {_enough_samples(config, batch)}"
        )
    if config.quantization_parameters.min_agreement and not measured.task:
        cautions.append(
            "The report's samples hold no decision to count, so nothing checked min_agreement "
            "on new samples. Add data_dir, or more calibration samples."
        )
    if names := measured.uncounted_nodes:
        cautions.append(
            f"The work of {first_and_more(names)} cannot be counted, as Quantline does not know "
            "the operator. The share of the work in integers is therefore unknown."
        )
    if not config.is_integer:
        cautions.append(_FLOAT_FORMAT_NOTES[config.quantization_parameters.precision])
    unfused = [
        n.name
        for n in measured.nodes
        if n.precision in INTEGER_PRECISIONS and n.integer_kernel is False
    ]
    if unfused:
        cautions.append(
            f"{measured.latency.runtime} runs {len(unfused)} quantized layer(s) in float, "
            f"first {unfused[0]}."
        )
    return cautions
