"""Runs attention scores in integers, which pays on long sequences, as far as the aim allows."""

from quantline.graph.attention import find_score_products
from quantline.quantize.plan import Choices
from quantline.search.bisection import first_that, quarters
from quantline.search.ranking import product_losses
from quantline.search.thresholds import MIN_ATTENTION_SHARE
from quantline.search.trials import Trials


def try_integer_scores(trials: Trials, choices: Choices, aim_db: float) -> Choices:
    quantizer, macs = trials.quantizer, trials.workload.macs
    rule, products = quantizer.target.layers.get("MatMul"), find_score_products(quantizer.model)
    if not (products and quantizer.target.runs_here and rule and rule.dynamic):
        return choices
    nodes = quantizer.place(choices)
    names = [
        name
        for name in products
        if macs[name] and nodes[name].precision == "float32" and name not in choices.nodes
    ]
    if sum(macs[name] for name in names) <= MIN_ATTENTION_SHARE * sum(macs.values()):
        return choices

    def holds(count: int) -> bool:
        return trials.sqnr_db(choices.but(integer_scores=names[:count])) >= aim_db

    candidate = choices.but(integer_scores=names)
    kept, reason = trials.is_faster(candidate, choices)
    if kept and not holds(len(names)):
        losses = product_losses(trials, candidate)
        names = sorted(names, key=lambda name: losses[name] / macs[name])
        if count := first_that([*quarters(len(names))[-2::-1], 0], holds):
            candidate = choices.but(integer_scores=names[:count])
            kept, reason = trials.is_faster(candidate, choices)
        else:
            kept, reason = False, f"{aim_db:.1f} dB does not hold with them"
    name = f"integers for {len(candidate.integer_scores)} product(s) of queries and keys"
    score = trials.score(candidate, trials.all) if kept else None
    trials.record(name, kept, reason, score, "integer_scores")
    return candidate if kept else choices
