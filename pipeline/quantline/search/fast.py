"""`effort: fast`: the rules, and then one check, which moves layers to float only if it fails."""

from dataclasses import replace

from quantline.quantize.plan import Choices
from quantline.search import thresholds
from quantline.search.aim import Aim
from quantline.search.equalization import equalize_all, find_equalizations
from quantline.search.fast_rules import apply_structural_rules, by_structure
from quantline.search.goal import Goal
from quantline.search.loop import Search
from quantline.search.options import Options
from quantline.search.trials import Trials


def fast_choices(trials: Trials, aim: Aim, choices: Choices) -> Choices:
    """No clock is read, and the config's budgets steer nothing."""
    quantizer, goal = trials.quantizer, Goal(thresholds.FAST_AIM_DB)
    found = find_equalizations(quantizer, choices, aim.allows_dynamic)
    if aim.must_equalize:
        choices = equalize_all(quantizer, choices)
    for rule in by_structure(quantizer, choices, found, aim):
        trials.record(rule.name, True, rule.reason, choice=rule.choice)
        choices = rule.choices
    choices = apply_structural_rules(quantizer, choices, trials.workload)
    if 4 in choices.weight_bits.values() or trials.meets(choices, goal):
        return choices
    # Per-token ranges would take a second ranking.
    search = Search(trials, replace(aim, allows_dynamic=False), goal)
    choices = search.recover(Options(trials, choices, found, allows_dynamic=False))
    search.withdraw_unused(choices)
    return choices
