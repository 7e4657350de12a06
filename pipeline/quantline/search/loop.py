"""The order of trying: first what costs no speed, the rest only to reach the aim."""

from quantline.quantize.equalization.factors import Equalization
from quantline.quantize.plan import Choices, NodeChoice
from quantline.search import equalization, techniques
from quantline.search.aim import Aim
from quantline.search.attention import try_integer_scores
from quantline.search.bit_widths import narrow_weights, widen_tensors
from quantline.search.costs import Costs, layer_costs
from quantline.search.equalization import drop_spare_equalizers
from quantline.search.mixed_precision import PrecisionSearch
from quantline.search.per_token import try_row_ranges
from quantline.search.ranking import tensor_losses, try_mixed_ranges
from quantline.search.thresholds import (
    CLEARLY_ABOVE_AIM_DB,
    INT4_AIM_DB,
    NEAR_AIM_DB,
    STRONG_EQUALIZATION,
    WORTH_PER_TOKEN_SEARCH,
)
from quantline.search.trials import Trials


def search(trials: Trials, choices: Choices, aim: Aim) -> Choices:
    narrow = [name for name, bits in choices.weight_bits.items() if bits == 4]
    wider = NodeChoice(precision="int8_weights", reason="4-bit weights cost too much accuracy here")
    choices = choices.but(
        nodes=choices.nodes | dict.fromkeys(narrow, wider),
        weight_bits={name: bits for name, bits in choices.weight_bits.items() if bits != 4},
    )
    choices = _Search(trials, aim).run(choices)
    if narrow:
        aim_db = aim.sqnr_db if aim.is_required else INT4_AIM_DB
        choices = narrow_weights(trials, choices, narrow, aim_db)
    plan = trials.quantizer.draft(choices).plan
    precisions = {plan.nodes[name].precision for name in trials.quantizer.layers}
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
    def __init__(self, trials: Trials, aim: Aim) -> None:
        self.trials, self.aim, self.quantizer = trials, aim, trials.quantizer
        self.equalizations: dict[str, Equalization] = {}

    def run(self, choices: Choices) -> Choices:
        trials, aim, quantizer = self.trials, self.aim, self.quantizer
        start = trials.score(choices, trials.held_out)
        trials.record(
            "start", True, f"all that can be is integer; {choices.range_method} ranges", start
        )
        self.equalizations = equalization.find_equalizations(quantizer, choices)
        if aim.must_equalize:
            choices = equalization.equalize_all(quantizer, choices)
        choices = self._recover(choices)

        has_extras = any(not quantizer.chains[tensor].is_free for tensor in choices.equalized)
        rank_all = self._falls_short(choices) or has_extras or aim.mix_ranges
        losses = tensor_losses(trials, choices, only_free=not rank_all)
        if aim.mix_ranges or (aim.choose_method and self._falls_short(choices)):
            thin = set() if aim.mix_ranges else techniques.thin_tensors(trials, choices)
            ranked = sorted((t for t in losses if t not in thin), key=lambda t: -losses[t])
            choices = try_mixed_ranges(trials, choices, ranked[: trials.effort.mixed_tensors])
        if has_extras and not self._falls_short(choices):
            choices = drop_spare_equalizers(
                trials, choices, self.equalizations, losses, aim.sqnr_db
            )
        if quantizer.target.recovers_in_16_bits and self._falls_short(choices):
            choices = widen_tensors(trials, choices, losses, aim.sqnr_db)
            losses |= dict.fromkeys(choices.widened, 0.0)

        costs = layer_costs(quantizer, choices, trials.workload)
        precision = PrecisionSearch(trials, choices, losses, costs, self.equalizations)
        choices = precision.float_where_faster(choices)
        if self._falls_short(choices):
            choices = self._reach_aim(choices, precision, losses, costs)
        else:
            choices = precision.float_where_free(choices)
        choices = precision.never_slower(choices)
        if aim.allows_dynamic and not self._falls_short(choices):
            choices = try_integer_scores(trials, choices, aim.sqnr_db)
        return choices

    def _recover(self, choices: Choices) -> Choices:
        trials, equalizations = self.trials, self.equalizations
        if not self._falls_short(choices, NEAR_AIM_DB):
            # With accuracy to spare, a mild gain is not worth the risk of clipping new data.
            equalizations = {
                t: b for t, b in equalizations.items() if b.gain >= STRONG_EQUALIZATION
            }
            if techniques.thin_tensors(trials, choices) == set(
                self.quantizer.draft(choices).plan.tensors
            ):
                return techniques.try_rounding(trials, choices, self.aim.choose_bias_correction)
        self.quantizer.observe_equalized(
            equalization.with_factors(choices, equalizations, equalizations)
        )
        choices = equalization.try_equalizing(trials, choices, equalizations, free=True)
        if self.aim.choose_method:
            choices = techniques.try_range_methods(trials, choices)
        choices = self._try_dynamic(choices)
        if self._falls_short(choices):
            even = equalization.try_equalizing(trials, choices, equalizations, free=False)
            # Dynamic ranges cannot clip outliers, so they may only pay once those are gone.
            choices = self._try_dynamic(even) if even != choices else choices
        # Last, since a gain in the weights hides behind larger errors elsewhere.
        return techniques.try_rounding(trials, choices, self.aim.choose_bias_correction)

    def _try_dynamic(self, choices: Choices) -> Choices:
        wanted = self.aim.choose_dynamic and self._falls_short(choices, NEAR_AIM_DB)
        return techniques.try_dynamic_ranges(self.trials, choices) if wanted else choices

    def _reach_aim(
        self, choices: Choices, precision: PrecisionSearch, losses: dict[str, float], costs: Costs
    ) -> Choices:
        """By float alone, or by ranges for each row and then float: whichever is faster."""
        trials, aim = self.trials, self.aim
        first = len(trials.steps)
        plain = precision.reach(choices, aim.sqnr_db, aim.is_required)
        time = precision.predicted_time(plain)
        if not aim.allows_dynamic or time <= WORTH_PER_TOKEN_SEARCH * precision.predicted_time(
            choices
        ):
            return plain
        second = len(trials.steps)
        by_row = try_row_ranges(trials, choices, losses, aim.sqnr_db)
        if not by_row.per_row:
            return plain
        short = self._falls_short(by_row)
        losses = tensor_losses(trials, by_row, only_free=False) if short else losses
        other = PrecisionSearch(trials, by_row, losses, costs, self.equalizations)
        by_row = other.reach(by_row, aim.sqnr_db, aim.is_required) if short else by_row
        enough = trials.sqnr_db(by_row) >= min(aim.sqnr_db, trials.sqnr_db(plain))
        if enough and other.predicted_time(by_row) < time:
            trials.withdraw(slice(first, second), "per-token ranges are faster")
            return by_row
        trials.withdraw(slice(second, None), "float alone is faster")
        return plain

    def _falls_short(self, choices: Choices, margin_db: float = 0) -> bool:
        trials, aim_db = self.trials, self.aim.sqnr_db + margin_db
        is_clear = trials.score(choices, trials.held_out).sqnr_db >= aim_db + CLEARLY_ABOVE_AIM_DB
        return not is_clear and trials.sqnr_db(choices) < aim_db
