"""Turns measurements into findings, the weightiest first."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from quantline.errors import first_and_more
from quantline.export.boundary import joined_parts
from quantline.graph.editing import name_of
from quantline.metrics.signal import DEGRADED_DB, GOOD_DB
from quantline.runtime.host import saturates
from quantline.verify.attribution import NodeError, nodes_to_float
from quantline.verify.layer_errors import node_results
from quantline.verify.model_pair import ModelPair
from quantline.verify.nodes import Examination
from quantline.verify.remedies import Remedies, Remedy
from quantline.verify.results import Finding, Measurements, OutputReport
from quantline.verify.unquantized import why_in_float

_DEAD_DB = 3.0  # noise of half the signal's power
_FEW, _DOMINANT_SHARE = 3, 0.6  # so few nodes with most of the error are worth excluding
_HEAVY_CLIPPING, _NOTABLE_SHARE = 0.001, 0.1  # of a tensor's values; of the whole error
_MOSTLY_INTEGER, _NO_SPEEDUP = 0.9, 1.05  # of the MACs; a speed-up within the timing's noise


@dataclass(frozen=True)
class Case:
    pair: ModelPair
    examination: Examination
    measured: Measurements
    remedies: Remedies | None  # None for another tool's model, which no config of ours made
    unfused_db: float | None  # the worst slice without onnxruntime's integer kernels

    @property
    def worst(self) -> OutputReport:
        judged = (output for output in self.measured.outputs if output.judged)
        return min(judged, key=lambda output: output.worst_slice.sqnr_db)

    @property
    def falls_short(self) -> bool:
        goal_db = self.remedies.goal_db if self.remedies else GOOD_DB
        return self.worst.worst_slice.sqnr_db < goal_db


def find(case: Case) -> list[Finding]:
    checks = (_saturation, _culprits, _clipping, _speed)
    return [finding for check in checks for finding in check(case)]


def with_sample_finding(measured: Measurements, notes: Sequence[str]) -> Measurements:
    """Add what earlier stages found wrong with the samples, ahead of the findings on speed."""
    if not notes:
        return measured
    poor = Finding(kind="samples", title="The samples are poor", detail=" ".join(notes))
    findings = sorted(
        [*measured.findings, poor], key=lambda f: f.kind in ("float_nodes", "no_speedup")
    )
    return measured.model_copy(update={"findings": findings})


def _with(remedy: Remedy | None) -> dict[str, Any]:
    return asdict(remedy) if remedy else {}


def _saturation(case: Case) -> Iterator[Finding]:
    now = case.worst.worst_slice.sqnr_db
    if case.unfused_db is not None and case.unfused_db > now + 3:
        yield Finding(
            kind="saturation",
            title="This CPU's integer kernels saturate",
            detail=f"It has no VNNI. Computed exactly, the model has {case.unfused_db:.1f} dB, not "
            f"{now:.1f}. To deploy on such a CPU, quantize for the target cpu-avx2.",
        )


def _culprits(case: Case) -> Iterator[Finding]:
    node_errors, output, part = case.examination.node_errors, case.worst, case.worst.worst_slice
    is_dead = part.sqnr_db < _DEAD_DB and part.name != output.name and output.sqnr_db >= DEGRADED_DB
    total = case.examination.noise
    if not total:
        return
    count = next(
        (n for n in range(1, _FEW) if _share(node_errors[:n], total) >= _DOMINANT_SHARE), _FEW
    )
    share = _share(node_errors[:count], total)
    dominates = share >= _DOMINANT_SHARE and len(node_errors) >= 2 * count
    is_near = part.sqnr_db < GOOD_DB + 10
    if not (case.falls_short or (dominates and is_near)):
        return
    remedy = None
    if case.falls_short and case.remedies:
        model, plan = case.pair.float_model, case.pair.plan
        remedy = case.remedies.float_outputs([o.name for o in case.measured.outputs])
        remedy = remedy or case.remedies.float_nodes(
            [nodes_to_float(b, model, plan) for b in node_errors[:16]]
        )
    names = [error.node for error in node_errors[:count]]
    causes = _cause(node_errors[0], case.pair)
    if is_dead:
        title = f"{part.name} is dead, at {part.sqnr_db:.1f} dB"
        detail = (
            f"The whole output's cosine of {output.cosine:.4f} hides that. "
            f"The cause is {names[0]}: {causes}."
        )
        ends = [value for value in case.pair.float_model.graph.outputs if value.name == output.name]
        if output.name in case.pair.plan.choices.rounded and any(map(joined_parts, ends)):
            detail += " split_outputs: true would give each part of this output its own scale."
        yield Finding(kind="dead_slice", title=title, detail=detail, nodes=names, **_with(remedy))
        return
    title = f"{first_and_more(names)} cause{'s' * (len(names) == 1)} {share:.0%} of the error"
    title += "" if dominates or len(node_errors) <= _FEW else "; many nodes share the rest"
    yield Finding(
        kind="dominant_nodes",
        title=title,
        detail=f"With all else in float, {causes}.",
        nodes=names,
        **_with(remedy),
    )


def _share(node_errors: Sequence[NodeError], total: float) -> float:
    return sum(error.noise for error in node_errors) / total


def _cause(error: NodeError, pair: ModelPair) -> str:
    tensor = max(error.tensor_noise, key=error.tensor_noise.__getitem__, default=None)
    if tensor is None or error.weight_noise > error.tensor_noise[tensor]:
        return f"rounding its weights leaves {error.sqnr_db:.1f} dB"
    is_result = tensor == node_results(pair.float_model, pair.plan).get(error.node)
    return f"rounding its {'result' if is_result else 'input'} leaves {error.sqnr_db:.1f} dB"


def _clipping(case: Case) -> Iterator[Finding]:
    node_errors, seen = case.examination.node_errors, case.examination.seen
    total = case.examination.noise
    clipped = {
        tensor: (noise, error.node)
        for error in node_errors
        for tensor, noise in error.tensor_noise.items()
        if seen[tensor].clipped >= _HEAVY_CLIPPING
    }
    if (
        case.falls_short
        and clipped
        and sum(n for n, _ in clipped.values()) >= _NOTABLE_SHARE * total
    ):
        worst = max(clipped, key=clipped.__getitem__)
        yield Finding(
            kind="clipping",
            title=f"{len(clipped)} tensor(s) are heavily clipped",
            detail=f"{seen[worst].clipped:.1%} of the values of {worst} lie outside its range. The "
            "range method cuts too much, or calibration saw quieter data than this.",
            nodes=list(dict.fromkeys(node for _, node in clipped.values())),
            **_with(case.remedies.wider_ranges() if case.remedies else None),
        )


def _speed(case: Case) -> Iterator[Finding]:
    measured, latency = case.measured, case.measured.latency
    if not case.pair.expects_integers or measured.not_quantized:
        return
    share = case.pair.work.counted_share
    floats = [node for node in measured.nodes if node.macs and not node.integer_kernel]
    is_slow = latency.is_target and latency.speedup < _NO_SPEEDUP
    if floats and share < _MOSTLY_INTEGER:
        sources = {name_of(node): node for node in case.pair.float_model.graph}
        work = "counted work" if measured.uncounted_nodes else "work"
        reasons: Counter[str] = Counter()
        for node in floats:
            reasons[why_in_float(node, sources[node.name])] += node.macs
        names = [node.name for node in sorted(floats, key=lambda node: -node.macs)]
        yield Finding(
            kind="float_nodes",
            title=f"{1 - share:.0%} of the {work} stays in float",
            detail=f"That is {len(floats)} node(s), the largest {names[0]}. "
            f"The main reason: {reasons.most_common(1)[0][0]}.",
            nodes=names,
        )
    if is_slow:
        if latency.float_ms < 1 and share:
            cause = "The model is so small that converting to and from integers outweighs the gain."
        elif share < _MOSTLY_INTEGER or measured.uncounted_nodes:
            cause = "Too much of the work stays in float."
        elif saturates():
            cause = "This CPU has no VNNI, without which integer kernels gain little."
        else:
            cause = (
                "Its time goes to other nodes than the products, or to converting between types."
            )
        title = f"No speed-up here: {latency.speedup:.2f}× as fast as float"
        yield Finding(kind="no_speedup", title=title, detail=cause)
