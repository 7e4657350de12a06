"""`min_speedup`: the most accurate choices that are fast enough, by timing them."""

from bisect import bisect_left
from collections.abc import Sequence

from quantline.quantize.plan import Choices
from quantline.search import thresholds
from quantline.search.bisection import first_that
from quantline.search.options import Options
from quantline.search.trials import Trials


def most_accurate_at_speed(options: Options, least: float) -> Choices:
    trials, wanted = options.trials, least * thresholds.SPEED_MARGIN
    choices = options.precision.float_at_no_cost(
        options.precision.float_where_faster(options.start)
    )
    if not trials.timings.has_speedup(choices, wanted):
        choices = _fast_enough(trials, options.faster(choices), least)
    if trials.timings.speedup(choices) >= wanted * thresholds.WORTH_ACCURACY:
        choices = _spend_spare_time(options, choices, least)
    speedup = trials.timings.speedup(choices)
    name = f"the most accurate at {least:g}×" if speedup >= least else "the fastest that was found"
    reason = f"{speedup:.2f}× as fast, with {trials.described(choices)}"
    trials.record(name, True, reason, trials.score(choices, trials.all))
    return choices


def _fast_enough(trials: Trials, steps: Sequence[Choices], least: float) -> Choices:
    """Return the first step that is fast enough. Else the first that is as fast as any."""
    last = first_that(
        range(len(steps) - 1, -1, -1),
        lambda index: trials.sqnr_db(steps[index]) >= thresholds.LEAST_BUDGET_DB,
    )
    if trials.timings.has_speedup(steps[last], least):
        wanted = least * thresholds.SPEED_MARGIN
        return steps[
            first_that(range(last + 1), lambda n: trials.timings.has_speedup(steps[n], wanted))
        ]

    def is_slower(index: int) -> bool:
        timings = range(thresholds.MOST_TIMINGS)
        return all(trials.timings.is_faster(steps[last], steps[index])[0] for _ in timings)

    # The budget is missed anyway, so accuracy is given up only for time that every timing shows.
    return steps[first_that(range(last + 1), lambda index: not is_slower(index))]


def _spend_spare_time(options: Options, choices: Choices, least: float) -> Choices:
    trials, wanted, found = options.trials, least * thresholds.SPEED_MARGIN, [choices]
    reason = f"raised to float, as min_speedup {least:g} leaves time for it"
    for number, steps in enumerate(options.more_accurate(choices, reason)):
        count = bisect_left(
            steps, True, key=lambda step: not trials.timings.has_speedup(step, wanted)
        )
        found += steps[:count][-1:]
        if number and count < len(steps):  # the next series starts where this one ends
            break
    return max(found, key=trials.sqnr_db)
