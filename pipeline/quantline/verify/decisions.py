"""Counts the decisions that a model keeps on the report's samples, and estimates them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from quantline.calibrate.workload import affordable
from quantline.data.samples import Sample, Split
from quantline.metrics.amplification import estimate_share_lost
from quantline.metrics.evaluator import Candidate, Evaluator
from quantline.metrics.figures import Evaluation
from quantline.metrics.tasks.decisions import Decisions, Tallies
from quantline.metrics.tasks.embedding import Embedding

_NEIGHBOUR_MACS, _LEAST_NEIGHBOURS, _MOST_NEIGHBOURS = 6e11, 16, 128


def held_out_decisions(
    evaluator: Evaluator, candidate: Candidate, decisions: Decisions[Any], split: Split, macs: float
) -> Evaluation:
    """Only the report's samples are scored. For embeddings, the others serve as neighbours."""
    samples, count = split.report, sum(len(sample.items) or 1 for sample in split.report)
    if isinstance(decisions, Embedding):
        more = min(affordable(_NEIGHBOUR_MACS, macs, _LEAST_NEIGHBOURS), _MOST_NEIGHBOURS)
        samples, decisions = split.all()[: len(samples) + more], decisions.scoring_only(count)
    evaluation = score_decisions(evaluator, candidate, decisions, samples, count)
    if evaluation.task:
        evaluation.task.source = "held_out" if split.held_out else "given"
    return evaluation


def score_decisions(
    evaluator: Evaluator,
    candidate: Candidate,
    decisions: Decisions[Any],
    samples: Sequence[Sample],
    count: int,
) -> Evaluation:
    """Score the samples, and add the estimate from the margins of the first `count` items."""
    tallies, candidate = Tallies(decisions), replace(candidate, key=candidate.key or "shipped")
    evaluation = evaluator.score(candidate, samples, decisions, "counting decisions", [tallies])
    rows = evaluator.score(candidate, samples, tallies)[:count]
    has_margins = min(map(len, rows)) > 1
    if evaluation.task and has_margins and (lost := estimate_share_lost(rows, decisions.decisive)):
        evaluation.task.estimate = 100 * (1 - lost.value)
        evaluation.task.estimate_error = 100 * lost.error
    return evaluation
