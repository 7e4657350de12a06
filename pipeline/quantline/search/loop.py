"""The search's order of steps: first what costs no speed, the rest only as the budgets ask."""

from collections.abc import Collection

from quantline.quantize.plan import Choices, NodeChoice
from quantline.search import equalization, techniques, thresholds
from quantline.search.aim import Aim, accelerator_goal
from quantline.search.attention import try_integer_scores
from quantline.search.bit_widths import (
    integers_for_the_rest,
    narrow_weights,
    widen_for_litert,
    widen_tensors,
)
from quantline.search.fast_rules import by_structure, is_transformer
from quantline.search.goal import Goal
from quantline.search.missed_aim import record_if_missed
from quantline.search.options import Options
from quantline.search.per_token import try_per_token
from quantline.search.ranking import try_mixed_ranges
from quantline.search.recurrent import try_integer_recurrence
from quantline.search.size_budget import fill_size, shrink_to_size
from quantline.search.speed_budget import most_accurate_at_speed
from quantline.search.trials import Trials

_STEPS = ("ranges, equalization and rounding", "each layer's precision", "speed to spare")


class Search:
    """One search. After `run`, its `options` hold the other ways that it could have gone."""

    def __init__(self, trials: Trials, aim: Aim, goal: Goal) -> None:
        self.trials, self.aim, self.goal, self.quantizer = trials, aim, goal, trials.quantizer
        # What costs no speed is tried as for the default aim, however low the config's own is.
        self._goals = [Goal(max(thresholds.DEFAULT_AIM_DB, goal.sqnr_db)), goal]
        self._has_speed_goal = bool(aim.min_speedup and self.quantizer.target.runs_here)
        self.options: Options

    def run(self, choices: Choices) -> Choices:
        trials, goal = self.trials, self.goal
        narrow = [name for name, bits in choices.weight_bits.items() if bits == 4]
        reason = "4-bit weights cost too much accuracy here"
        wider = NodeChoice(precision="int8_weights", reason=reason)
        choices = choices.but(
            nodes=choices.nodes | dict.fromkeys(narrow, wider),
            weight_bits={name: bits for name, bits in choices.weight_bits.items() if bits != 4},
        )
        self.options = self._free_gains(choices)
        choices = self._within_budgets(self.options)
        if narrow:
            is_decoder = trials.workload.prefill is not None
            usual_db = thresholds.INT4_DECODER_AIM_DB if is_decoder else thresholds.INT4_AIM_DB
            for_int4 = goal if goal.is_required else Goal(usual_db)
            choices = narrow_weights(trials, choices, narrow, for_int4)
            if is_decoder and self.aim.allows_dynamic:
                found = self.options.equalizations
                choices = integers_for_the_rest(trials, choices, narrow, found, for_int4)
        choices = shrink_to_size(trials, choices)
        self.withdraw_unused(choices)
        return choices

    def _free_gains(self, choices: Choices) -> Options:
        trials, aim, quantizer = self.trials, self.aim, self.quantizer
        quantizer.progress.step(1, _STEPS)
        reason = f"all that can be is integer; {choices.range_method} ranges"
        trials.record(
            "start", True, reason, trials.score(choices, trials.first_look or trials.held_out)
        )
        found = equalization.find_equalizations(quantizer, choices, aim.allows_dynamic)
        if aim.must_equalize:
            choices = equalization.equalize_all(quantizer, choices)
        choices = self._try_transformer_rules(choices, found) or self._try_each(choices, found)
        # Last, since a gain in the weights hides behind larger errors elsewhere.
        choices = techniques.try_rounding(
            trials, choices, aim.choose_bias_correction, self._could_gain(choices)
        )

        options = Options(trials, choices, found, aim.allows_dynamic)
        is_static = not (choices.dynamic and is_transformer(quantizer))
        if aim.mix_ranges or (aim.choose_method and is_static and self._could_gain(choices)):
            losses = options.losses
            thin = set() if aim.mix_ranges else techniques.thin_tensors(trials, choices)
            ranked = sorted((t for t in losses if t not in thin), key=lambda t: -losses[t])
            mixed = try_mixed_ranges(
                trials, choices, ranked[: trials.effort.mixed_tensors], aim.mix_ranges
            )
            return options if mixed == choices else options.starting_at(mixed)
        return options

    def _try_transformer_rules(self, choices: Choices, found: equalization.Found) -> Choices | None:
        """Try all at once what a transformer nearly always needs. Return None if that fails."""
        trials, quantizer = self.trials, self.quantizer
        if trials.effort.is_thorough or not (
            is_transformer(quantizer) and self._could_gain(choices)
        ):
            return None
        rules = list(by_structure(quantizer, choices, found, self.aim))
        if not (rules and rules[-1].choices.dynamic):
            return None
        name, ruled = ", and ".join(rule.name for rule in rules), rules[-1].choices
        needed = thresholds.MIN_EQUALIZATION_GAIN_DB
        better = techniques.keep_if_better(trials, name, choices, ruled, needed)
        return None if better == choices else better

    def _try_each(self, choices: Choices, found: equalization.Found) -> Choices:
        trials = self.trials
        if is_near := self._could_gain(choices, thresholds.NEAR_AIM_DB):
            # One pass over the samples then serves all trials.
            trials.evaluator.close()
            self.quantizer.draft(equalization.with_factors(choices, found, found))
        else:
            # With accuracy to spare, a mild gain is not worth the risk of clipping new data.
            strong = thresholds.STRONG_EQUALIZATION
            found = {tensor: one for tensor, one in found.items() if one.gain >= strong}
            tensors = self.quantizer.draft(choices).plan.tensors
            if techniques.thin_tensors(trials, choices) == set(tensors):
                return choices
        choices = equalization.try_equalizing(trials, choices, found, free=True)
        if self.aim.choose_method and (is_near or trials.effort.is_thorough):
            choices = techniques.try_range_methods(trials, choices)
        choices = self._try_dynamic(choices)
        if self._could_gain(choices):
            even = equalization.try_equalizing(trials, choices, found, free=False)
            # Dynamic ranges cannot clip outliers, so they may only pay once those are gone.
            choices = self._try_dynamic(even) if even != choices else choices
        return choices

    def _try_dynamic(self, choices: Choices) -> Choices:
        wanted = self.aim.choose_dynamic and self._could_gain(choices, thresholds.NEAR_AIM_DB)
        return techniques.try_dynamic_ranges(self.trials, choices) if wanted else choices

    def _could_gain(self, choices: Choices, margin_db: float = 0) -> bool:
        return any(self.trials.misses(choices, goal.shifted(margin_db)) for goal in self._goals)

    def _within_budgets(self, options: Options) -> Choices:
        self.quantizer.progress.step(2, _STEPS)
        if self.quantizer.target.integer_only:
            return self._widened(options).start
        if self.goal.is_required:
            return self._fastest_for_goal(options)
        if self._has_speed_goal and self.aim.min_speedup:
            choices = most_accurate_at_speed(options, self.aim.min_speedup)
            if not self.trials.timings.has_speedup(choices, self.aim.min_speedup):
                choices = self._with_integer_recurrence(choices)
        elif self.aim.max_bytes and not self.quantizer.target.float_is_costly:
            reason = "max_size_mb asks for the most accurate model; min_speedup keeps integers"
            choices = options.precision.in_float(options.start, reason)
            self.trials.record("float for every node", True, reason)
        else:
            return self._fastest_for_goal(options)
        return fill_size(options.precision, choices) if self.aim.max_bytes else choices

    def recover(self, options: Options) -> Choices:
        """Give up the least speed that reaches the goal, for a start that misses it."""
        options = self._widened(options)
        if self.quantizer.target.integer_only or not self.trials.misses(options.start, self.goal):
            return options.start
        return self._give_up_speed(options, options.start)

    def _fastest_for_goal(self, options: Options) -> Choices:
        trials, goal, options = self.trials, self.goal, self._widened(options)
        choices = options.precision.float_where_faster(options.start)
        if is_short := trials.misses(choices, goal):
            choices = self._give_up_speed(options, choices)
        else:
            choices = options.precision.float_at_no_cost(choices)
        if is_short and self.quantizer.target.float_is_costly and not goal.is_required:
            return choices
        self.quantizer.progress.step(3, _STEPS)
        if self.aim.allows_dynamic and trials.meets(choices, goal):
            choices = try_integer_scores(trials, choices, goal)
        if not is_short:
            choices = self._without_spare_muls(options, choices)
        return self._with_integer_recurrence(options.precision.never_slower(choices))

    def _with_integer_recurrence(self, choices: Choices) -> Choices:
        is_allowed = self.aim.allows_dynamic
        return try_integer_recurrence(self.trials, choices, self.goal) if is_allowed else choices

    def _widened(self, options: Options) -> Options:
        trials, goal, target, widen = self.trials, self.goal, self.quantizer.target, widen_tensors
        if target.is_for_tflite and not goal.is_required:  # its 16-bit kernels are far slower
            goal = accelerator_goal(trials.task.decisions)
            if target.backend == "litert":
                widen = widen_for_litert
            else:  # the NPU's own kernels round a little differently
                goal = goal.shifted(thresholds.LIMIT_MARGIN_DB)
        if target.recovers_in_16_bits and trials.misses(options.start, goal):
            return options.starting_at(widen(trials, options.start, options.losses, goal))
        return options

    def _give_up_speed(self, options: Options, choices: Choices) -> Choices:
        if self.quantizer.target.float_is_costly and not self.goal.is_required:
            return self._on_accelerator(options, choices)
        choices = self._reach(options, choices, self.goal)
        if not self.goal.is_required:  # else the report has it as a missed limit
            record_if_missed(options.precision, choices, self.goal)
        return choices

    def _without_spare_muls(self, options: Options, choices: Choices) -> Choices:
        """Drop the Muls that the goal can spare. Below the default aim, that must save time."""
        trials, first = self.trials, len(self.trials.steps)
        runs_here = self.quantizer.target.runs_here

        def saving(kept: Collection[str]) -> float:
            dropped = (t for t in choices.equalized if t not in kept)
            paid = (t for t in dropped if not self.quantizer.chains[t].needs_no_mul)
            time = options.costs.per_conversion * sum(map(trials.workload.size, paid))
            return 1 + time / (options.precision.predicted_time(choices) or 1)

        if runs_here and saving(()) < thresholds.WORTH_ACCURACY:
            return choices
        fewer = equalization.drop_spare_muls(trials, choices, options.equalizations, self.goal)
        is_worth_it = not runs_here or saving(fewer.equalized) >= thresholds.WORTH_ACCURACY
        if fewer == choices or is_worth_it or not self._could_gain(fewer):
            return fewer
        trials.withdraw(slice(first, None), "that saves too little time, so the accuracy is kept")
        return choices

    def _on_accelerator(self, options: Options, choices: Choices) -> Choices:
        """Leave the accelerator only to become `good`, and offer the plan that reaches the goal."""
        trials, good = self.trials, accelerator_goal(self.trials.task.decisions)
        if trials.misses(choices, good):
            # A .tflite file with float nodes runs on a CPU, where a few more cost little.
            is_tflite = self.quantizer.target.is_for_tflite
            return options.precision.reach(choices, self.goal if is_tflite else good)
        first = len(trials.steps)
        accurate = options.precision.reach(choices, self.goal)
        del trials.steps[first:]
        if trials.sqnr_db(accurate) > trials.sqnr_db(choices) + thresholds.NEAR_BEST_DB:
            trials.offer(accurate, choices)
        return choices

    def _reach(self, options: Options, choices: Choices, goal: Goal) -> Choices:
        """Reach the goal by float alone, or by per-token quantization and float: the faster way."""
        trials, precision = self.trials, options.precision
        first = len(trials.steps)
        plain = precision.reach(choices, goal)
        time = precision.predicted_time(plain)
        tolerated = thresholds.WORTH_PER_TOKEN_SEARCH * precision.predicted_time(choices)
        macs, layers = trials.workload.macs, self.quantizer.layers
        raised = [
            layers[name] for name in plain.nodes.keys() - choices.nodes.keys() if name in layers
        ]
        lead = sum(macs.get(one.name, 0) * (-1 if one.is_convolution else 1) for one in raised)
        # Per-token ranges can only stand in for matrix products in float.
        if not self.aim.allows_dynamic or time <= tolerated or lead <= 0:
            return plain
        second = len(trials.steps)
        per_token = try_per_token(trials, choices, options.losses, goal)
        if not per_token.per_row:
            return plain
        is_short = trials.misses(per_token, goal)
        other = options.precision_from(per_token, rank_anew=is_short)
        per_token = other.reach(per_token, goal) if is_short else per_token
        enough = trials.headroom(per_token, goal) >= min(0, trials.headroom(plain, goal))
        if enough and other.predicted_time(per_token) < time:
            trials.withdraw(slice(first, second), "per-token ranges are faster")
            return per_token
        trials.withdraw(slice(second, None), "float alone is faster")
        return plain

    def withdraw_unused(self, choices: Choices) -> None:
        plan = self.quantizer.draft(choices).plan
        precisions = {plan.nodes[name].precision for name in self.quantizer.layers}
        in_use = {
            "equalized": choices.equalized,
            "per_row": choices.per_row,
            "integer_scores": plan.score_products,
            "dynamic": "dynamic" in precisions,
            **dict.fromkeys(("range_method", "tensor_methods"), plan.tensors),
            **dict.fromkeys(("compensate", "correct_bias"), precisions - {"float32", "float16"}),
        }
        unused = [choice for choice, used in in_use.items() if not used]
        self.trials.withdraw(slice(None), "nothing in the final model uses it", unused)
