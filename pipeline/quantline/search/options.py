"""`Options`: the ways to trade accuracy and speed, once every free gain has been taken."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from quantline.quantize.plan import Choices
from quantline.search import thresholds
from quantline.search.attention import float_score_products, least_harmful_first
from quantline.search.bisection import quarters
from quantline.search.costs import Costs, layer_costs
from quantline.search.equalization import Found, with_fewer_muls
from quantline.search.mixed_precision import PrecisionSearch
from quantline.search.per_token import with_token_ranges
from quantline.search.ranking import tensor_losses
from quantline.search.trials import Trials


@dataclass(frozen=True)
class Options:
    trials: Trials
    start: Choices
    equalizations: Found
    allows_dynamic: bool
    ranked: Choices | None = None  # those whose sensitivities stand for the start's

    @cached_property
    def losses(self) -> Mapping[str, float]:
        """Each tensor's sensitivity, which is measured only when a choice depends on it."""
        losses = tensor_losses(self.trials, self.ranked or self.start)
        return losses | dict.fromkeys(self.start.widened, 0.0)  # 16 bits lose nothing

    @cached_property
    def costs(self) -> Costs:
        return layer_costs(self.trials.quantizer, self.start, self.trials.workload)

    @cached_property
    def precision(self) -> PrecisionSearch:
        return self.precision_from(self.start, rank_anew=False)

    def precision_from(self, choices: Choices, rank_anew: bool) -> PrecisionSearch:
        def losses() -> Mapping[str, float]:
            return tensor_losses(self.trials, choices) if rank_anew else self.losses

        return PrecisionSearch(self.trials, choices, losses, self.costs, self.equalizations)

    def starting_at(self, choices: Choices) -> "Options":
        """Go on from choices that changed a few tensors, with the sensitivities of these."""
        return replace(self, start=choices, ranked=self.ranked or self.start)

    def faster(self, choices: Choices) -> list[Choices]:
        """Return the choices, then steps from them that are each faster and less accurate."""
        trials, steps = self.trials, [choices]
        names = float_score_products(trials, choices) if self.allows_dynamic else []
        if names and trials.timings.is_faster(choices.but(integer_scores=names), choices)[0]:
            names = least_harmful_first(trials, choices, names)
            steps += [choices.but(integer_scores=names[:count]) for count in quarters(len(names))]
        fewer = with_fewer_muls(trials, steps[-1], self.equalizations)
        return steps + fewer[-2::-1]

    def more_accurate(self, choices: Choices, reason: str) -> Iterator[list[Choices]]:
        """Yield series of steps from the choices, in which each is more accurate and slower.

        The second series has per-token ranges. A third adds float nodes to its last step.
        """
        trials = self.trials
        yield self.precision.ladder(choices, reason)
        steps = with_token_ranges(trials, choices, self.losses) if self.allows_dynamic else []
        if steps and trials.gain(steps[-1], choices).db >= thresholds.MIN_PER_TOKEN_GAIN_DB:
            yield steps
            yield self.precision_from(steps[-1], rank_anew=True).ladder(steps[-1], reason)
