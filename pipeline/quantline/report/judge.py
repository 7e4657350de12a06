"""From measurements to the verdict, the missed limits and the warnings that they call for."""

from collections import Counter

from quantline.analysis.metrics import DEGRADED_DB, GOOD_DB, verdict_for
from quantline.config.schema import QuantizationParameters
from quantline.report.schema import Judgement, Measurements

_SLOWER = 0.95  # closer to 1 than this is timing noise


def judge(measured: Measurements, limits: QuantizationParameters, warnings: list[str]) -> Judgement:
    worst = min((output.worst_slice for output in measured.outputs), key=lambda s: s.sqnr_db)
    verdict = verdict_for(worst.sqnr_db)
    threshold = DEGRADED_DB if verdict == "broken" else GOOD_DB
    relation = "at or above" if verdict == "good" else "below"
    reason = (
        f"the worst slice, {worst.name}, has {worst.sqnr_db:.1f} dB, {relation} {threshold:g} dB"
    )
    for output in measured.outputs:
        if not output.finite:
            verdict, reason = "broken", f"{output.name} holds values that are not finite"

    missed = []
    for part in (output.worst_slice for output in measured.outputs):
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
        warnings=warnings + _cautions(measured),
    )


def _cautions(measured: Measurements) -> list[str]:
    cautions = []
    if not measured.samples.held_out:
        cautions.append(
            "There are too few samples to hold any back, so accuracy was measured on samples that "
            "also set the ranges, and may be optimistic. Use 30 or more."
        )
    if measured.integer_mac_share == 0:
        layers = Counter(node.reason for node in measured.nodes if node.macs)
        cause = layers.most_common(1)[0][0] if layers else "the model has no layers"
        cautions.append(f"Nothing is computed in integers. The commonest reason: {cause}.")
    elif measured.latency.speedup < _SLOWER:
        cautions.append("On this machine the quantized model is slower than the float one.")
    unfused = [
        n.name
        for n in measured.nodes
        if n.precision in ("int8", "dynamic") and n.integer_kernel is False
    ]
    if unfused:
        cautions.append(
            f"onnxruntime runs {len(unfused)} quantized layer(s) in float, first {unfused[0]}."
        )
    return cautions
