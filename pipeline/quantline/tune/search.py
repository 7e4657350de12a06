"""The order of trying: first what costs no speed, the rest only to reach the aim."""

from dataclasses import dataclass

from quantline.quantize.balance import Balance
from quantline.quantize.plan import Choices, NodeChoice
from quantline.tune import recovery
from quantline.tune.costs import Costs, layer_costs
from quantline.tune.effort import INT4_AIM_DB
from quantline.tune.extras import drop_spare_equalizers, try_row_ranges
from quantline.tune.precision import PrecisionSearch
from quantline.tune.ranking import tensor_losses, try_mixed_ranges
from quantline.tune.scores import try_integer_scores
from quantline.tune.trials import Trials
from quantline.tune.widths import narrow_weights, widen_tensors

_CLEAR_DB = 6.0  # above the aim on the held-out samples, which spares running the others
_MARGIN_DB = 3.0  # within it above the aim, what costs next to no time is still worth trying
_WORTH_ANOTHER_WAY = 1.03  # a smaller slowdown is not worth a second search


@dataclass(frozen=True)
class Brief:
    """What the config leaves to the search."""

    aim_db: float
    aim_is_required: bool
    choose_method: bool
    mix_ranges: bool
    choose_dynamic: bool
    allows_dynamic: bool
    choose_bias_correction: bool = True
    must_equalize: bool = False


def search(trials: Trials, choices: Choices, brief: Brief) -> Choices:
    narrow = [name for name, bits in choices.weight_bits.items() if bits == 4]
    wider = NodeChoice(precision="int8_weights", reason="4-bit weights cost too much accuracy here")
    choices = choices.but(
        nodes=choices.nodes | dict.fromkeys(narrow, wider),
        weight_bits={name: bits for name, bits in choices.weight_bits.items() if bits != 4},
    )
    choices = _Search(trials, brief).run(choices)
    if narrow:
        aim_db = brief.aim_db if brief.aim_is_required else INT4_AIM_DB
        choices = narrow_weights(trials, choices, narrow, aim_db)
    plan = trials.workshop.draft(choices).plan
    precisions = {plan.nodes[name].precision for name in trials.workshop.layers}
    in_use = {
        "equalized": choices.equalized,
        "per_row": choices.per_row,
        "dynamic": "dynamic" in precisions,
        **dict.fromkeys(("range_method", "tensor_methods"), plan.tensors),
        **dict.fromkeys(("compensate", "correct_bias"), precisions - {"float32", "float16"}),
    }
    idle = [choice for choice, used in in_use.items() if not used]
    trials.withdraw(slice(None), "nothing in the final model uses it", idle)
    return choices


class _Search:
    def __init__(self, trials: Trials, brief: Brief) -> None:
        self.trials, self.brief, self.workshop = trials, brief, trials.workshop
        self.balances: dict[str, Balance] = {}

    def run(self, choices: Choices) -> Choices:
        trials, brief, workshop = self.trials, self.brief, self.workshop
        start = trials.score(choices, trials.held_out)
        trials.record(
            "start", True, f"all that can be is integer; {choices.range_method} ranges", start
        )
        self.balances = recovery.find_balances(workshop, choices)
        if brief.must_equalize:
            choices = recovery.equalize_all(workshop, choices)
        choices = self._recover(choices)

        has_extras = any(not workshop.chains[tensor].is_free for tensor in choices.equalized)
        rank_all = self._falls_short(choices) or has_extras or brief.mix_ranges
        losses = tensor_losses(trials, choices, only_free=not rank_all)
        if brief.mix_ranges or (brief.choose_method and self._falls_short(choices)):
            thin = set() if brief.mix_ranges else recovery.thin_tensors(trials, choices)
            ranked = sorted((t for t in losses if t not in thin), key=lambda t: -losses[t])
            choices = try_mixed_ranges(trials, choices, ranked[: trials.effort.mixed_tensors])
        if has_extras and not self._falls_short(choices):
            choices = drop_spare_equalizers(trials, choices, self.balances, losses, brief.aim_db)
        if workshop.target.recovers_in_16_bits and self._falls_short(choices):
            choices = widen_tensors(trials, choices, losses, brief.aim_db)
            losses |= dict.fromkeys(choices.widened, 0.0)

        costs = layer_costs(workshop.model, workshop.target, choices, trials.workload)
        precision = PrecisionSearch(trials, choices, losses, costs, self.balances)
        choices = precision.float_where_faster(choices)
        if self._falls_short(choices):
            choices = self._reach_aim(choices, precision, losses, costs)
        else:
            choices = precision.float_where_free(choices)
        choices = precision.never_slower(choices)
        if brief.allows_dynamic and not self._falls_short(choices):
            choices = try_integer_scores(trials, choices, brief.aim_db)
        return choices

    def _recover(self, choices: Choices) -> Choices:
        trials, balances = self.trials, self.balances
        if not self._falls_short(choices, _MARGIN_DB):
            # With accuracy to spare, a mild gain is not worth the risk of clipping new data.
            balances = {t: b for t, b in balances.items() if b.gain >= recovery.STRONG_GAIN}
            if recovery.thin_tensors(trials, choices) == set(
                self.workshop.draft(choices).plan.tensors
            ):
                return recovery.try_rounding(trials, choices, self.brief.choose_bias_correction)
        self.workshop.observe_equalized(recovery.with_factors(choices, balances, balances))
        choices = recovery.try_equalizing(trials, choices, balances, free=True)
        if self.brief.choose_method:
            choices = recovery.try_range_methods(trials, choices)
        choices = self._try_dynamic(choices)
        if self._falls_short(choices):
            even = recovery.try_equalizing(trials, choices, balances, free=False)
            # Dynamic ranges cannot clip outliers, so they may only pay once those are gone.
            choices = self._try_dynamic(even) if even != choices else choices
        # Last, since a gain in the weights hides behind larger errors elsewhere.
        return recovery.try_rounding(trials, choices, self.brief.choose_bias_correction)

    def _try_dynamic(self, choices: Choices) -> Choices:
        wanted = self.brief.choose_dynamic and self._falls_short(choices, _MARGIN_DB)
        return recovery.try_dynamic_ranges(self.trials, choices) if wanted else choices

    def _reach_aim(
        self, choices: Choices, precision: PrecisionSearch, losses: dict[str, float], costs: Costs
    ) -> Choices:
        """By float alone, or by ranges for each row and then float: whichever is faster."""
        trials, brief = self.trials, self.brief
        first = len(trials.steps)
        plain = precision.reach(choices, brief.aim_db, brief.aim_is_required)
        time = precision.predicted_time(plain)
        if not brief.allows_dynamic or time <= _WORTH_ANOTHER_WAY * precision.predicted_time(
            choices
        ):
            return plain
        second = len(trials.steps)
        by_row = try_row_ranges(trials, choices, losses, brief.aim_db)
        if not by_row.per_row:
            return plain
        short = self._falls_short(by_row)
        losses = tensor_losses(trials, by_row, only_free=False) if short else losses
        other = PrecisionSearch(trials, by_row, losses, costs, self.balances)
        by_row = other.reach(by_row, brief.aim_db, brief.aim_is_required) if short else by_row
        enough = trials.sqnr_db(by_row) >= min(brief.aim_db, trials.sqnr_db(plain))
        if enough and other.predicted_time(by_row) < time:
            trials.withdraw(slice(first, second), "ranges for each row are faster")
            return by_row
        trials.withdraw(slice(second, None), "float alone is faster")
        return plain

    def _falls_short(self, choices: Choices, margin_db: float = 0) -> bool:
        trials, aim_db = self.trials, self.brief.aim_db + margin_db
        is_clear = trials.score(choices, trials.held_out).sqnr_db >= aim_db + _CLEAR_DB
        return not is_clear and trials.sqnr_db(choices) < aim_db
