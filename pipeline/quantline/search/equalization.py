"""Decides where cross-layer equalization and SmoothQuant are worth applying."""

from collections.abc import Iterable
from dataclasses import astuple

import numpy as np

from quantline.graph.editing import name_of
from quantline.quantize.equalization.factors import Equalization, choose_factors
from quantline.quantize.plan import Choices
from quantline.quantize.quantizer import Quantizer
from quantline.quantize.tied import has_table
from quantline.search.bisection import quarters
from quantline.search.goal import Goal
from quantline.search.techniques import keep_if_better
from quantline.search.thresholds import (
    ESTIMATE_NOISE_DB,
    MIN_EQUALIZATION_GAIN_DB,
    STRONG_EQUALIZATION,
)
from quantline.search.trials import Trials
from quantline.signature import Array

Found = dict[str, Equalization]  # by tensor


def find_equalizations(
    quantizer: Quantizer, choices: Choices, allows_dynamic: bool = False
) -> Found:
    """Return factors for each tensor where they promise a gain.

    A decoder's loudest channels are nearly constant, so those of a dynamic one may be centered.
    """
    rule, is_decoder = quantizer.target.layers.get("MatMul"), quantizer.observer.workload.prefill
    may_center = bool(allows_dynamic and is_decoder and rule and rule.dynamic)
    nodes = quantizer.place(choices)
    equalizations = {}
    for tensor, chain in quantizer.chains.items():
        producer = nodes.get(name_of(chain.tensor.producer()))
        # Dividing what an integer kernel has rounded already would restore nothing.
        too_late = chain.source is None and producer is not None and producer.integer_output
        quantized = all(nodes[layer.name].is_integer for layer in chain.readers)
        excluded = any(layer.name in choices.nodes for layer in chain.layers)
        touched = (chain.start, *(node.outputs[0] for node in chain.path))
        rounded = any(value.name in choices.rounded for value in touched)
        if too_late or excluded or rounded or not quantized:
            continue
        if found := _factors(quantizer, tensor, may_center):
            equalizations[tensor] = found
    return equalizations


def _factors(quantizer: Quantizer, tensor: str, may_center: bool) -> Equalization | None:
    def choose() -> Array:
        chain, statistics = quantizer.chains[tensor], quantizer.statistics
        shares = may_center and any(has_table(one, quantizer.layers) for one in chain.readers)
        found = choose_factors(chain, statistics, quantizer.target.integer_only, may_center, shares)
        return np.array([*astuple(found)[1:], *found.factors] if found else [])

    if not (kept := quantizer.memo.array(("equalization", tensor, may_center), choose).tolist()):
        return None
    return Equalization(kept[4:], kept[0], kept[1], bool(kept[2]), bool(kept[3]))


def with_factors(choices: Choices, equalizations: Found, tensors: Iterable[str]) -> Choices:
    added = {tensor: equalizations[tensor].factors for tensor in tensors}
    centered = {*choices.centered, *(t for t in added if equalizations[t].is_centered)}
    return choices.but(equalized=choices.equalized | added, centered=sorted(centered))


def equalize_all(quantizer: Quantizer, choices: Choices) -> Choices:
    """Equalize without a trial wherever that promises a gain and adds no node."""
    equalizations = find_equalizations(quantizer, choices)
    foldable = [tensor for tensor in equalizations if quantizer.chains[tensor].needs_no_mul]
    return with_factors(choices, equalizations, foldable)


def try_equalizing(trials: Trials, choices: Choices, equalizations: Found, free: bool) -> Choices:
    """Try the tensors that need no Mul (`free`), or the others.

    Strong gains are tried first, so that they are not dropped with the doubtful ones.
    """
    chains = trials.quantizer.chains
    for strong in (True, False):
        tensors = [
            tensor
            for tensor, found in equalizations.items()
            if chains[tensor].needs_no_mul == free and (found.gain >= STRONG_EQUALIZATION) == strong
        ]
        kind = f"{len(tensors)} {'very' if strong else 'mildly'} uneven tensor(s)"
        name = f"equalize {kind}{'' if free else ', adding a Mul node for each'}"
        candidate = with_factors(choices, equalizations, tensors)
        choices = keep_if_better(trials, name, choices, candidate, MIN_EQUALIZATION_GAIN_DB)
    return choices


def with_fewer_muls(trials: Trials, choices: Choices, equalizations: Found) -> list[Choices]:
    """Return the choices with none of their equalizing Muls, then with more, and last with all."""
    chains, size = trials.quantizer.chains, trials.workload.size
    paid = [tensor for tensor in choices.equalized if not chains[tensor].needs_no_mul]
    paid.sort(key=lambda tensor: -equalizations[tensor].saved / (size(tensor) or 1))
    return [
        choices.but(equalized={t: f for t, f in choices.equalized.items() if t not in paid[count:]})
        for count in sorted({0, *quarters(len(paid))})
    ]


def drop_spare_muls(trials: Trials, choices: Choices, equalizations: Found, goal: Goal) -> Choices:
    """Remove the equalizing Muls that the goal does not need, the least useful first."""
    steps = with_fewer_muls(trials, choices, equalizations)
    # They cost little time, which is not worth the risk of missing a budget on decisions.
    safe = goal.shifted(ESTIMATE_NOISE_DB) if goal.is_budget_on_decisions else goal
    step = steps[trials.first_to_reach(safe, range(len(steps)), steps.__getitem__)]
    if dropped := len(choices.equalized) - len(step.equalized):
        name, score = f"no equalizing Mul for {dropped} tensor(s)", trials.score(step, trials.all)
        trials.record(name, True, f"{goal} holds without them", score, "equalized")
    return step
