"""Turns measurements into the verdict, the missed limits and the warnings that they call for."""

from quantline.config.schema import Config
from quantline.metrics.signal import DEGRADED_DB, GOOD_DB, Verdict, verdict_for
from quantline.quantize.plan import INTEGER_PRECISIONS
from quantline.verify.results import Judgement, Measurements

_SIMULATED = "is simulated in float32 here, so the latency says nothing about hardware that has it."
_FLOAT_FORMAT_NOTES = {
    "bf16": f"bfloat16 {_SIMULATED}",
    "bfp16": f"BFP16 {_SIMULATED} The file does not shrink.",
    "fp16": "onnxruntime's CPU kernels compute most float16 nodes in float32. Hardware that does "
    "not will be faster, and a little less accurate, than measured here.",
}


def judge(measured: Measurements, config: Config, is_external: bool, is_random: bool) -> Judgement:
    limits = config.quantization_parameters
    judged = [output for output in measured.outputs if output.judged]
    worst = min((output.worst_slice for output in judged), key=lambda s: s.sqnr_db)
    verdict = verdict_for(worst.sqnr_db)
    threshold = DEGRADED_DB if verdict == "broken" else GOOD_DB
    relation = "at or above" if verdict == "good" else "below"
    reason = (
        f"the worst slice, {worst.name}, has {worst.sqnr_db:.1f} dB, {relation} {threshold:g} dB"
    )
    if not any(output.compared for output in judged):
        verdict, reason = "unverified", "no sample gave an output that could be compared"
    if config.uses_random_data:
        verdict, reason = "unverified", "it was calibrated and measured on random data"
    if is_random:
        verdict, reason = "unverified", "the model draws random numbers, so no two runs agree"
    for output in judged:
        if not output.finite:
            verdict, reason = "broken", f"{output.name} holds values that are not finite"

    missed = []
    for part in (output.worst_slice for output in judged):
        if limits.min_sqnr_db is not None and part.sqnr_db < limits.min_sqnr_db:
            missed.append(
                f"min_sqnr_db is {limits.min_sqnr_db:g}, but {part.name} has {part.sqnr_db:.1f} dB."
            )
        if limits.min_cosine is not None and part.cosine < limits.min_cosine:
            missed.append(
                f"min_cosine is {limits.min_cosine:g}, but {part.name} has {part.cosine:.6f}."
            )
    return Judgement(
        verdict=verdict,
        verdict_reason=reason,
        missed_limits=missed,
        warnings=_cautions(measured, config, is_external)
        + _doubts(measured) * (verdict == "good")
        + _remedies(verdict, config) * (not is_external),
    )


def _doubts(measured: Measurements) -> list[str]:
    return [
        f"A few samples carry most of the error in {output.name}, so new data may fall below "
        f"{GOOD_DB:g} dB. Add samples, or check the model with `quantline evaluate`."
        for output in measured.outputs
        if output.judged and output.sqnr_interval_db and output.sqnr_interval_db[0] < DEGRADED_DB
    ]


def _remedies(verdict: Verdict, config: Config) -> list[str]:
    limits = config.quantization_parameters
    may_search = config.is_integer and not (limits.plan or config.imports_qat)
    if verdict not in ("degraded", "broken") or not may_search:
        return []
    if limits.effort == "fast":
        return ["effort: fast tries no recovery. Use the default effort for a better result."]
    if limits.min_sqnr_db is None:
        return ["Set min_sqnr_db to let the search give up more size and speed for accuracy."]
    return []


def _cautions(measured: Measurements, config: Config, is_external: bool) -> list[str]:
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
            "also set the ranges, and may be optimistic. Use 30 or more."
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
            f"onnxruntime runs {len(unfused)} quantized layer(s) in float, first {unfused[0]}."
        )
    return cautions
