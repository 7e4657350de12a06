"""The order of trying: first what costs no speed, the rest only to reach the aim."""

from dataclasses import dataclass

from quantline.quantize.plan import Choices
from quantline.tune import recovery
from quantline.tune.precision import PrecisionSearch, drop_spare_equalizers
from quantline.tune.ranking import tensor_losses, try_mixed_ranges
from quantline.tune.trials import Trials

_SURVEY_SHARE = 0.25  # of the sensitivity budget, when only free gains are left to find


@dataclass(frozen=True)
class Brief:
    """What the config leaves to the search."""

    aim_db: float
    aim_is_required: bool
    choose_method: bool
    mix_ranges: bool
    choose_dynamic: bool


def search(trials: Trials, choices: Choices, brief: Brief) -> Choices:
    workshop, effort = trials.workshop, trials.effort

    def falls_short(choices: Choices) -> bool:
        return trials.score(choices, trials.all).sqnr_db < brief.aim_db

    start = trials.score(choices, trials.held_out)
    trials.record(f"int8 with {choices.range_method} ranges", True, "the starting point", start)
    balances = recovery.find_balances(workshop, choices)
    workshop.observe_equalized(recovery.with_factors(choices, balances, balances))
    choices = recovery.try_equalizing(trials, choices, balances, free=True)
    if brief.choose_method:
        choices = recovery.try_range_methods(trials, choices)
    choices = recovery.try_rounding(trials, choices)
    if falls_short(choices):
        choices = recovery.try_equalizing(trials, choices, balances, free=False)
    if brief.choose_dynamic and falls_short(choices):
        choices = recovery.try_dynamic_ranges(trials, choices)

    short = falls_short(choices)
    budget = effort.sensitivity * (1 if short else _SURVEY_SHARE)
    losses = tensor_losses(trials, choices, budget)
    if brief.mix_ranges or (brief.choose_method and short):
        ranked = sorted(losses, key=losses.__getitem__, reverse=True)
        choices = try_mixed_ranges(trials, choices, ranked[: effort.mixed_tensors])
    choices = PrecisionSearch(trials, choices, losses).run(brief.aim_db, brief.aim_is_required)
    if not short:
        choices = drop_spare_equalizers(trials, choices, balances, losses, brief.aim_db)
    return choices
