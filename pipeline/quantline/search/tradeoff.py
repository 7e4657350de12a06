"""Picks the plans that `explore` shows, spread from the fastest to the most accurate."""

import math
from collections.abc import Sequence

from quantline.quantize.plan import Choices
from quantline.search import thresholds
from quantline.search.bisection import quarters
from quantline.search.bit_widths import widening_order
from quantline.search.mixed_precision import with_float_weights
from quantline.search.options import Options

_REASON = "raised to float for this point of the trade-off"


def tradeoff_plans(options: Options, chosen: Choices) -> list[Choices]:
    """Return the chosen plan and others, by rising SQNR. Few are both slower and less accurate."""
    trials, precision = options.trials, options.precision
    start = precision.float_at_no_cost(precision.float_where_faster(options.start))
    series = [options.faster(start)]
    if trials.quantizer.target.recovers_in_16_bits:
        names = widening_order(trials, start, options.losses)
        counts = {*quarters(len(names)), len(names) // 8}
        series.append([start.but(widened=names[:count]) for count in sorted(counts)])
    series += options.more_accurate(start, _REASON)
    in_float = precision.in_float(start, _REASON)
    names = precision.weights_by_worth(in_float, math.inf)
    series.append([with_float_weights(in_float, names[:n]) for n in (0, *quarters(len(names)))])
    pool = [plan for steps in series for plan in _spread(steps, thresholds.STEPS_OF_A_SERIES)]
    pool = list({plan.key: plan for plan in (*pool, chosen)}.values())
    pool.sort(key=trials.sqnr_db)

    def cost(plan: Choices) -> float:
        is_timed = trials.quantizer.target.runs_here
        return 1 / trials.timings.speedup(plan) if is_timed else trials.estimated_cost(plan)

    # Of the plans in float throughout, which are all as slow, the ends show what size buys.
    ends = {chosen.key, in_float.key, pool[-1].key}
    best = [
        plan
        for index, plan in enumerate(pool)
        if plan.key in ends
        or all(cost(plan) * thresholds.WORTH_ACCURACY < cost(other) for other in pool[index + 1 :])
    ]
    keys = ends | {plan.key for plan in _spread(best, thresholds.MOST_POINTS - len(ends) + 1)}
    others = [plan for plan in pool if plan.key not in keys]
    keys |= {plan.key for plan in _spread(others, thresholds.LEAST_POINTS - len(keys))}
    return [plan for plan in pool if plan.key in keys]


def _spread(plans: Sequence[Choices], count: int) -> list[Choices]:
    """Return at most `count` plans at even distances, with the first and the last."""
    count = min(count, len(plans))
    return [plans[round(n * (len(plans) - 1) / max(1, count - 1))] for n in range(count)]
