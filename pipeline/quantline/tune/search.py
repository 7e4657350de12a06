"""The order of trying: first what costs no speed, the rest only to reach the aim."""

from dataclasses import dataclass

from quantline.quantize.plan import Choices
from quantline.tune import recovery
from quantline.tune.extras import drop_spare_equalizers, try_row_ranges
from quantline.tune.precision import PrecisionSearch
from quantline.tune.ranking import tensor_losses, try_mixed_ranges
from quantline.tune.trials import Trials

_CLEAR_DB = 6.0


@dataclass(frozen=True)
class Brief:
    """What the config leaves to the search."""

    aim_db: float
    aim_is_required: bool
    choose_method: bool
    mix_ranges: bool
    choose_dynamic: bool
    choose_rows: bool


def search(trials: Trials, choices: Choices, brief: Brief) -> Choices:
    workshop, effort = trials.workshop, trials.effort

    def falls_short(choices: Choices) -> bool:
        # A wide margin on the held-out samples spares running the others.
        is_clear = trials.score(choices, trials.held_out).sqnr_db >= brief.aim_db + _CLEAR_DB
        return not is_clear and trials.sqnr_db(choices) < brief.aim_db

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

    has_extras = any(not workshop.chains[tensor].is_free for tensor in choices.equalized)
    rank_all = falls_short(choices) or has_extras or brief.mix_ranges
    losses = tensor_losses(trials, choices, only_free=not rank_all)
    if brief.mix_ranges or (brief.choose_method and falls_short(choices)):
        ranked = sorted(losses, key=losses.__getitem__, reverse=True)
        choices = try_mixed_ranges(trials, choices, ranked[: effort.mixed_tensors])
    if has_extras and not falls_short(choices):
        choices = drop_spare_equalizers(trials, choices, balances, losses, brief.aim_db)
    if brief.choose_rows and falls_short(choices):
        choices = try_row_ranges(trials, choices, losses, brief.aim_db)
        if choices.per_row and falls_short(choices):
            losses = tensor_losses(trials, choices, only_free=False)

    precision = PrecisionSearch(trials, choices, losses)
    choices = precision.float_where_faster(choices)
    if falls_short(choices):
        choices = precision.reach(choices, brief.aim_db, brief.aim_is_required)
    else:
        choices = precision.float_where_free(choices)
    return precision.never_slower(choices)
