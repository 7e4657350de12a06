"""Tells of a default aim that the search fell short of, with the cause and the key."""

import math

from quantline.quantize.plan import Choices
from quantline.search import thresholds
from quantline.search.goal import Goal
from quantline.search.mixed_precision import PrecisionSearch, with_float_weights

MISSED_AIM = "aim"  # the `Step.choice` of a step whose reason is a warning


def record_if_missed(precision: PrecisionSearch, choices: Choices, goal: Goal) -> None:
    trials = precision.trials
    if trials.meets(choices, goal):
        return
    in_float = precision.in_float(choices, "")
    layers = [name for name in trials.quantizer.layers if name not in precision.forced]
    key = f"min_sqnr_db: {_least_db(goal, trials.sqnr_db(choices)):g}"
    if trials.effort is thresholds.EFFORTS["fast"]:
        key = f"effort: default and {key}"
    if trials.meets(in_float, goal):
        cause = f"the last dB would cost the most speed. Set {key} to pay for it"
    elif not trials.meets(with_float_weights(in_float, layers), goal):
        cause = (
            "even float falls short while the config keeps some nodes, inputs or outputs in "
            "integers. Relax those keys, such as input_dtype, output_dtype or node_info"
        )
    elif trials.task.max_bytes:
        cause = "float weights would make the file larger than max_size_mb. Raise that key"
    else:
        cause = (
            f"more float weights would take over {thresholds.MAX_SIZE_RATIO:.0%} of the float "
            f"size. Set {key} to put accuracy before size"
        )
    found = f"{trials.sqnr_db(choices):.1f} dB on its own samples"
    reason = f"The search missed its aim of {goal}. It stopped at {found}, as {cause}."
    trials.record("the aim", False, reason, choice=MISSED_AIM)


def _least_db(goal: Goal, now_db: float) -> float:
    """Return the `min_sqnr_db` that makes the aim binding."""
    aim_db = max(goal.plenty_db or goal.sqnr_db, math.ceil(now_db) + thresholds.NEAR_BEST_DB)
    return aim_db - thresholds.LIMIT_MARGIN_DB
