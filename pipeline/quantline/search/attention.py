"""Runs attention scores in integers, which pays on long sequences, as far as the aim allows."""

from quantline.graph.attention import find_score_products
from quantline.quantize.plan import Choices
from quantline.search.bisection import first_that, quarters
from quantline.search.goal import Goal
from quantline.search.ranking import product_losses
from quantline.search.thresholds import MIN_ATTENTION_SHARE
from quantline.search.trials import Trials


def float_score_products(trials: Trials, choices: Choices) -> list[str]:
    """List the products of queries and keys that could run in integers, if that is worth a try."""
    quantizer, macs = trials.quantizer, trials.workload.macs
    rule, products = quantizer.target.layers.get("MatMul"), find_score_products(quantizer.model)
    if not (products and quantizer.target.runs_here and rule and rule.dynamic):
        return []
    nodes = quantizer.place(choices)
    names = [
        name
        for name in products
        if macs[name] and nodes[name].precision == "float32" and name not in choices.nodes
    ]
    work = sum(macs[name] for name in products)
    return names * (work > MIN_ATTENTION_SHARE * sum(macs.values()))


def least_harmful_first(trials: Trials, choices: Choices, names: list[str]) -> list[str]:
    losses = product_losses(trials, choices.but(integer_scores=names))
    return sorted(names, key=lambda name: losses[name] / trials.workload.macs[name])


def try_integer_scores(trials: Trials, choices: Choices, goal: Goal) -> Choices:
    if not (names := float_score_products(trials, choices)):
        return choices

    def holds(count: int) -> bool:
        return trials.meets(choices.but(integer_scores=names[:count]), goal)

    count, reason = len(names), f"they are much of the work, and {goal} holds with them"
    if not holds(count):
        names = least_harmful_first(trials, choices, names)
        count = first_that([*quarters(count)[-2::-1], 0], holds)
    candidate, kept = choices.but(integer_scores=names[:count] or names), bool(count)
    if not kept:
        reason = f"{goal} does not hold with them"
    elif (timed := trials.timings.is_clearly_slower(candidate, choices))[0]:
        kept, reason = False, f"it took {timed[1]}"
    name = f"integers for {len(candidate.integer_scores)} product(s) of queries and keys"
    score = trials.score(candidate, trials.all) if kept else None
    trials.record(name, kept, reason, score, "integer_scores")
    return candidate if kept else choices
