"""The search's order of steps: first what costs no speed, the rest only to reach the aim."""

from quantline.quantize.equalization.factors import Equalization
from quantline.quantize.plan import Choices, NodeChoice
from quantline.search import equalization, techniques, thresholds
from quantline.search.aim import Aim
from quantline.search.attention import try_integer_scores
from quantline.search.bit_widths import narrow_weights, widen_tensors
from quantline.search.costs import Costs, layer_costs
from quantline.search.mixed_precision import PrecisionSearch
from quantline.search.per_token import try_per_token
from quantline.search.ranking import tensor_losses, try_mixed_ranges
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
        aim_db = aim.sqnr_db if aim.is_required else thresholds.INT4_AIM_DB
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
    unused = [choice for choice, used in in_use.items() if not used]
    trials.withdraw(slice(None), "nothing in the final model uses it", unused)
    return choices


class _Search:
    def __init__(self, trials: Trials, aim: Aim) -> None:
        self.trials, self.aim, self.quantizer = trials, aim, trials.quantizer
        self.equalizations: dict[str, Equalization] = {}

    def run(self, choices: Choices) -> Choices:
        trials, aim, quantizer = self.trials, self.aim, self.quantizer
        reason = f"all that can be is integer; {choices.range_method} ranges"
        trials.record("start", True, reason, trials.score(choices, trials.held_out))
        self.equalizations = found = equalization.find_equalizations(quantizer, choices)
        if aim.must_equalize:
            choices = equalization.equalize_all(quantizer, choices)
        choices = self._recover(choices)

        has_muls = any(not quantizer.chains[tensor].needs_no_mul for tensor in choices.equalized)
        rank_all = self._falls_short(choices) or has_muls or aim.mix_ranges
        losses = tensor_losses(trials, choices, skip_backbone=not rank_all)
        if aim.mix_ranges or (aim.choose_method and self._falls_short(choices)):
            thin = set() if aim.mix_ranges else techniques.thin_tensors(trials, choices)
            ranked = sorted((t for t in losses if t not in thin), key=lambda t: -losses[t])
            choices = try_mixed_ranges(trials, choices, ranked[: trials.effort.mixed_tensors])
        if has_muls and not self._falls_short(choices):
            choices = equalization.drop_spare_muls(trials, choices, found, losses, aim.sqnr_db)
        if quantizer.target.recovers_in_16_bits and self._falls_short(choices):
            choices = widen_tensors(trials, choices, losses, aim.sqnr_db)
            losses |= dict.fromkeys(choices.widened, 0.0)

        costs = layer_costs(quantizer, choices, trials.workload)
        precision = PrecisionSearch(trials, choices, losses, costs, found)
        choices = precision.float_where_faster(choices)
        if self._falls_short(choices):
            choices = self._reach_aim(choices, precision, losses, costs)
        else:
            choices = precision.float_at_no_cost(choices)
        choices = precision.never_slower(choices)
        if aim.allows_dynamic and not self._falls_short(choices):
            choices = try_integer_scores(trials, choices, aim.sqnr_db)
        return choices

    def _recover(self, choices: Choices) -> Choices:
        trials, equalizations = self.trials, self.equalizations
        if not self._falls_short(choices, thresholds.NEAR_AIM_DB):
            # With accuracy to spare, a mild gain is not worth the risk of clipping new data.
            strong = thresholds.STRONG_EQUALIZATION
            equalizations = {t: found for t, found in equalizations.items() if found.gain >= strong}
            tensors = self.quantizer.draft(choices).plan.tensors
            if techniques.thin_tensors(trials, choices) == set(tensors):
                return techniques.try_rounding(trials, choices, self.aim.choose_bias_correction)
        all_equalized = equalization.with_factors(choices, equalizations, equalizations)
        self.quantizer.observe_equalized(all_equalized)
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
        wanted = self.aim.choose_dynamic and self._falls_short(choices, thresholds.NEAR_AIM_DB)
        return techniques.try_dynamic_ranges(self.trials, choices) if wanted else choices

    def _reach_aim(
        self, choices: Choices, precision: PrecisionSearch, losses: dict[str, float], costs: Costs
    ) -> Choices:
        """Reach the aim by float alone, or by per-token quantization and float: the faster way."""
        trials, aim = self.trials, self.aim
        first = len(trials.steps)
        plain = precision.reach(choices, aim.sqnr_db, aim.is_required)
        time = precision.predicted_time(plain)
        tolerated = thresholds.WORTH_PER_TOKEN_SEARCH * precision.predicted_time(choices)
        if not aim.allows_dynamic or time <= tolerated:
            return plain
        second = len(trials.steps)
        per_token = try_per_token(trials, choices, losses, aim.sqnr_db)
        if not per_token.per_row:
            return plain
        short = self._falls_short(per_token)
        losses = tensor_losses(trials, per_token, skip_backbone=False) if short else losses
        other = PrecisionSearch(trials, per_token, losses, costs, self.equalizations)
        per_token = other.reach(per_token, aim.sqnr_db, aim.is_required) if short else per_token
        enough = trials.sqnr_db(per_token) >= min(aim.sqnr_db, trials.sqnr_db(plain))
        if enough and other.predicted_time(per_token) < time:
            trials.withdraw(slice(first, second), "per-token ranges are faster")
            return per_token
        trials.withdraw(slice(second, None), "float alone is faster")
        return plain

    def _falls_short(self, choices: Choices, margin_db: float = 0) -> bool:
        trials, aim_db = self.trials, self.aim.sqnr_db + margin_db
        held_out_db = trials.score(choices, trials.held_out).sqnr_db
        is_clear = held_out_db >= aim_db + thresholds.CLEARLY_ABOVE_AIM_DB
        return not is_clear and trials.sqnr_db(choices) < aim_db
